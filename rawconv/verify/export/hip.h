// In this folder: cc repro.c -I/opt/rocm/include -L/opt/rocm/lib -lamdhip64 -o repro && ./repro
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

#define CHECK(call) check(call, #call)
typedef hipModule_t Module;

static void check(hipError_t status, const char *call) {
  if (!status) return;
  fprintf(stderr, "%s: %s (%d)\n", call, hipGetErrorName(status), status);
  exit(3);
}
static void start(void) { CHECK(hipInit(0)); }
static hipError_t load(Module *module, const void *image) { return hipModuleLoadData(module, image); }
static uint64_t allocate(size_t size) {
  void *address;
  CHECK(hipMalloc(&address, size));
  return (uint64_t)address;
}
static uint64_t variable(Module module, const char *name) {
  void *address;
  size_t size;
  CHECK(hipModuleGetGlobal(&address, &size, module, name));
  return (uint64_t)address;
}
static void upload(uint64_t to, void *from, size_t size) { CHECK(hipMemcpyHtoD((void *)to, from, size)); }
static void download(void *to, uint64_t from, size_t size) { CHECK(hipMemcpyDtoH(to, (void *)from, size)); }
static void wait_for_device(void) { CHECK(hipDeviceSynchronize()); }

static void launch(Module module, const char *name, Dim grid, Dim block, Dim cluster, unsigned shared, int cooperative,
                   void **args) {
  hipFunction_t kernel;
  CHECK(hipModuleGetFunction(&kernel, module, name));
  if (cooperative)
    CHECK(hipModuleLaunchCooperativeKernel(kernel, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared, 0, args));
  else
    CHECK(hipModuleLaunchKernel(kernel, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared, 0, args, NULL));
}
