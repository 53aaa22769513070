// In this folder: nvcc repro.c -lcuda -o repro && ./repro
#include <cuda.h>

#define CHECK(call) check(call, #call)
typedef CUmodule Module;

static void check(CUresult status, const char *call) {
  const char *name = "?";
  if (!status) return;
  cuGetErrorName(status, &name);
  fprintf(stderr, "%s: %s (%d)\n", call, name, status);
  exit(3);
}
static void start(void) {
  CUcontext context;
  CHECK(cuInit(0));
  CHECK(cuDevicePrimaryCtxRetain(&context, 0));
  CHECK(cuCtxSetCurrent(context));
}
static CUresult load(Module *module, const void *image) { return cuModuleLoadDataEx(module, image, 0, NULL, NULL); }
static uint64_t allocate(size_t size) {
  CUdeviceptr address;
  CHECK(cuMemAlloc(&address, size));
  return address;
}
static uint64_t variable(Module module, const char *name) {
  CUdeviceptr address;
  size_t size;
  CHECK(cuModuleGetGlobal(&address, &size, module, name));
  return address;
}
static void upload(uint64_t to, void *from, size_t size) { CHECK(cuMemcpyHtoD(to, from, size)); }
static void download(void *to, uint64_t from, size_t size) { CHECK(cuMemcpyDtoH(to, from, size)); }
static void wait_for_device(void) { CHECK(cuCtxSynchronize()); }

static void launch(Module module, const char *name, Dim grid, Dim block, Dim cluster, unsigned shared, int cooperative,
                   void **args) {
  CUfunction kernel;
  CHECK(cuModuleGetFunction(&kernel, module, name));
  if (shared) CHECK(cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared));
  cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);  // where the chip has them
  CUlaunchAttribute options[] = {
      {.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value.cooperative = cooperative},
      {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {cluster.x, cluster.y, cluster.z}}};
  CUlaunchConfig config = {grid.x, grid.y, grid.z, block.x, block.y, block.z, shared, NULL, options, cluster.x ? 2 : 1};
  CHECK(cuLaunchKernelEx(&config, kernel, args, NULL));
}
