// One library that stands in for both libcuda and CUPTI. It is compiled against their real headers, so its callbacks
// have the real numbers and layouts. Its memory is the host's, and it runs the kernels of kernels.cu as C.
#define _GNU_SOURCE
#include <cuda.h>
#include <cupti.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define CONTEXT ((CUcontext)0x1000)
enum { MOST = 64, FAULT = CUDA_ERROR_ILLEGAL_ADDRESS };

typedef struct Module { char *ptx; float gain; } Module;
typedef struct Function { int is_kernel; Module *module; char name[64]; size_t count, offset[8], size[8]; } Function;
typedef struct Node { CUDA_KERNEL_NODE_PARAMS params; void *pointers[8]; char values[8][64]; } Node;
typedef struct Graph { size_t count; Node nodes[8]; } Graph;
static struct { char *start; size_t size; } allocations[MOST];
static CUpti_CallbackFunc subscriber;
static char enabled[1024];
static Graph *capturing;
static CUresult sticky;

static int setting(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback, void *data) {
  if (subscriber || setting("STAND_IN_PROFILER")) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  subscriber = callback;
  return 0;
}
CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) { subscriber = NULL; return 0; }
CUptiResult cuptiEnableCallback(uint32_t on, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain, CUpti_CallbackId id) {
  if (domain == CUPTI_CB_DOMAIN_DRIVER_API) enabled[id] = on;
  return 0;
}
static void report(CUpti_CallbackId id, CUpti_ApiCallbackSite site, const void *params, CUresult *result) {
  CUpti_CallbackData data = {.callbackSite = site, .functionParams = params, .functionReturnValue = result, .context = CONTEXT};
  if (subscriber && enabled[id]) subscriber(NULL, CUPTI_CB_DOMAIN_DRIVER_API, id, &data);
}
#define TRACED(name, body, ...)                                                  \
  name##_params params_ = {__VA_ARGS__};                                         \
  CUresult result = 0;                                                           \
  report(CUPTI_DRIVER_TRACE_CBID_##name, CUPTI_API_ENTER, &params_, &result);    \
  body;                                                                          \
  report(CUPTI_DRIVER_TRACE_CBID_##name, CUPTI_API_EXIT, &params_, &result);     \
  return result

CUresult cuInit(unsigned flags) {
  static int started;
  const char *injection = getenv("CUDA_INJECTION64_PATH");
  if (!started++ && injection) ((int (*)(void))dlsym(dlopen(injection, RTLD_NOW), "InitializeInjection"))();
  return 0;
}
// Libraries unload their modules after Python has ended.
__attribute__((destructor)) static void at_exit(void) { cuModuleUnload(NULL); }

CUresult cuDriverGetVersion(int *version) { *version = 13000; return 0; }
CUresult cuGetErrorName(CUresult error, const char **text) { *text = "CUDA_ERROR_STAND_IN"; return 0; }
CUresult cuGetErrorString(CUresult error, const char **text) { *text = error == FAULT ? "an illegal access" : "refused"; return 0; }
CUresult cuDeviceGetCount(int *count) { *count = 1; return 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { *device = index; return 0; }
CUresult cuCtxGetDevice(CUdevice *device) { *device = 0; return 0; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { snprintf(name, size, "Stand-in"); return 0; }
CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice device) { *id = 0; return 0; }
CUresult cuDeviceTotalMem(size_t *size, CUdevice device) { *size = 1 << 30; return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? 0 : 1024;
  return 0;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { *context = CONTEXT; return 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = CONTEXT; return 0; }
CUresult cuCtxSetCurrent(CUcontext context) { return 0; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) { return 0; }
CUresult cuCtxSynchronize(void) { return sticky; }
CUresult cuStreamSynchronize(CUstream stream) { return sticky; }
CUresult cuStreamQuery(CUstream stream) { return stream && setting("STAND_IN_SPINS") ? CUDA_ERROR_NOT_READY : sticky; }

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
  int slot = 0;
  while (allocations[slot].start) slot++;
  allocations[slot].start = mmap(NULL, size + 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  allocations[slot].size = size;
  *address = (CUdeviceptr)allocations[slot].start;
  return 0;
}
CUresult cuMemFree(CUdeviceptr address) {
  for (int slot = 0; slot < MOST; slot++)
    if (allocations[slot].start == (char *)address) {
      mprotect((void *)address, allocations[slot].size + 4096, PROT_NONE);
      allocations[slot].start = NULL;
    }
  return 0;
}
CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *size, CUdeviceptr address) {
  for (int slot = 0; slot < MOST; slot++)
    if (allocations[slot].start && address - (CUdeviceptr)allocations[slot].start < allocations[slot].size) {
      *start = (CUdeviceptr)allocations[slot].start, *size = allocations[slot].size;
      return 0;
    }
  return CUDA_ERROR_NOT_FOUND;
}
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) { return CUDA_ERROR_INVALID_VALUE; }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) { memcpy((void *)to, from, size); return sticky; }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) { memcpy(to, (void *)from, size); return sticky; }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) { return cuMemcpyHtoD(to, from, size); }
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) { return cuMemcpyDtoH(to, from, size); }
CUresult cuTexObjectCreate(CUtexObject *texture, const CUDA_RESOURCE_DESC *a, const CUDA_TEXTURE_DESC *b, const CUDA_RESOURCE_VIEW_DESC *c) {
  TRACED(cuTexObjectCreate, *texture = 77, texture, a, b, c);
}

static void *load(const char *ptx) {
  Module *module = malloc(sizeof *module);
  *module = (Module){strdup(ptx), 1};
  return module;
}
static Function *find(Module *module, const char *name, int is_kernel) {
  Function *function = calloc(1, sizeof *function);
  *function = (Function){is_kernel, module};
  strcpy(function->name, name);
  char entry[80];
  sprintf(entry, ".entry %s(", name);
  const char *at = strstr(module->ptx, entry), *end = strchr(at, ')');
  for (size_t used = 0; (at = strstr(at + 1, ".param ")) && at < end; function->count++) {
    size_t align = 0, bits = 0, length = 1;
    if (sscanf(at, ".param .align %zu .b%zu %*[^[][%zu", &align, &bits, &length) < 2) sscanf(at, ".param .%*c%zu", &bits), align = bits / 8;
    function->offset[function->count] = (used + align - 1) / align * align;
    function->size[function->count] = bits / 8 * length;
    used = function->offset[function->count] + function->size[function->count];
  }
  return function;
}
CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options, void **values) {
  TRACED(cuModuleLoadDataEx, *module = load(image), module, image, count, options, values);
}
CUresult cuLibraryLoadData(CUlibrary *library, const void *code, CUjit_option *a, void **b, unsigned c, CUlibraryOption *d, void **e, unsigned f) {
  TRACED(cuLibraryLoadData, *library = load(code), library, code, a, b, c, d, e, f);
}
CUresult cuModuleUnload(CUmodule module) { TRACED(cuModuleUnload, , module); }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) { *function = (CUfunction)find((Module *)module, name, 0); return 0; }
CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) { *kernel = (CUkernel)find((Module *)library, name, 1); return 0; }
CUresult cuKernelGetLibrary(CUlibrary *library, CUkernel kernel) { *library = (CUlibrary)((Function *)kernel)->module; return 0; }
CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
  Function *given = (Function *)kernel;
  *function = (CUfunction)find(load(given->module->ptx), given->name, 0);  // a library's module has a handle of its own
  return 0;
}
#define FUNCTION(handle) Function *f = (Function *)handle; if (f->is_kernel) return CUDA_ERROR_INVALID_HANDLE
CUresult cuFuncGetName(const char **name, CUfunction handle) { FUNCTION(handle); *name = f->name; return 0; }
CUresult cuFuncGetModule(CUmodule *module, CUfunction handle) { FUNCTION(handle); *module = (CUmodule)f->module; return 0; }
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction handle) { *value = which ? 0 : 1024; return 0; }
CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute which, int value) { return 0; }
CUresult cuFuncGetParamInfo(CUfunction handle, size_t index, size_t *offset, size_t *size) {
  FUNCTION(handle);
  if (index >= f->count) return CUDA_ERROR_INVALID_VALUE;
  *offset = f->offset[index], *size = f->size[index];
  return 0;
}
CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *size, CUmodule module, const char *name) {
  *address = (CUdeviceptr)&((Module *)module)->gain, *size = sizeof(float);
  return strcmp(name, "gain") ? CUDA_ERROR_NOT_FOUND : 0;
}

typedef struct { int n; float **rows; float *sums; } Job;
static int is_mapped(void *address) {
  CUdeviceptr start;
  size_t size;
  return !cuMemGetAddressRange(&start, &size, (CUdeviceptr)address);
}
static CUresult run(Function *f, void **args) {
  if (strstr(f->name, "scale")) {
    float a = *(float *)args[0], *x = *(float **)args[1];
    int n = *(int *)args[2];
    if (n && !is_mapped(x)) sticky = FAULT;
    for (int i = 0; i < n && i < 32 && !sticky; i++) x[i] *= a * f->module->gain;
  } else if (strstr(f->name, "gather")) {
    Job job = *(Job *)args[0];
    for (int i = 0; i < job.n; i++) job.sums[i] = job.rows[i][0], job.rows[i]++;
  }
  return 0;
}
static CUresult launch(CUfunction handle, const CUlaunchConfig *c, void **args, void **extra) {
  Function *f = (Function *)handle;
  void *unpacked[8];
  if (sticky || c->blockDimX > 1024) return sticky ? sticky : CUDA_ERROR_INVALID_VALUE;
  for (size_t i = 0; i < f->count; i++) unpacked[i] = args ? args[i] : (char *)extra[1] + f->offset[i];
  if (!capturing || !c->hStream) return run(f, unpacked);
  Node *node = &capturing->nodes[capturing->count++];
  node->params = (CUDA_KERNEL_NODE_PARAMS){handle, c->gridDimX, 1, 1, c->blockDimX, 1, 1, c->sharedMemBytes, node->pointers};
  for (size_t i = 0; i < f->count; i++) node->pointers[i] = memcpy(node->values[i], unpacked[i], f->size[i]);
  return 0;
}
CUresult cuLaunchKernel(CUfunction f, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz, unsigned shared, CUstream stream, void **args, void **extra) {
  CUlaunchConfig config = {x, y, z, bx, by, bz, shared, stream};
  TRACED(cuLaunchKernel, result = launch(f, &config, args, extra), f, x, y, z, bx, by, bz, shared, stream, args, extra);
}
CUresult cuLaunchCooperativeKernel(CUfunction f, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz, unsigned shared, CUstream stream, void **args) {
  CUlaunchConfig config = {x, y, z, bx, by, bz, shared, stream};
  TRACED(cuLaunchCooperativeKernel, result = launch(f, &config, args, NULL), f, x, y, z, bx, by, bz, shared, stream, args);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **args, void **extra) {
  TRACED(cuLaunchKernelEx, result = launch(f, config, args, extra), config, f, args, extra);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { *stream = (CUstream)0x70000; return 0; }
CUresult cuStreamDestroy(CUstream stream) { return 0; }
CUresult cuGraphDestroy(CUgraph graph) { return 0; }
CUresult cuGraphExecDestroy(CUgraphExec executable) { TRACED(cuGraphExecDestroy, , executable); }
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  TRACED(cuStreamBeginCapture_v2, capturing = calloc(1, sizeof *capturing), stream, mode);
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) { *graph = (CUgraph)capturing, capturing = NULL; return 0; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { *status = capturing != NULL; return 0; }
CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph, const CUgraphNode **a, const CUgraphEdgeData **b, size_t *c) {
  *id = 1;
  return cuStreamIsCapturing(stream, status);
}
CUresult cuGraphGetNodes(CUgraph handle, CUgraphNode *nodes, size_t *count) {
  Graph *graph = (Graph *)handle;
  for (size_t i = 0; nodes && i < graph->count; i++) nodes[i] = (CUgraphNode)&graph->nodes[i];
  *count = graph->count;
  return 0;
}
CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *type) { *type = CU_GRAPH_NODE_TYPE_KERNEL; return 0; }
CUresult cuGraphKernelNodeGetParams(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS *params) { *params = ((Node *)node)->params; return 0; }
CUresult cuGraphKernelNodeGetAttribute(CUgraphNode node, CUkernelNodeAttrID id, CUkernelNodeAttrValue *value) { return 0; }
CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
  TRACED(cuGraphInstantiateWithFlags, *executable = (CUgraphExec)graph, executable, graph, flags);
}
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *params) {
  TRACED(cuGraphExecKernelNodeSetParams_v2, ((Node *)node)->params = *params, executable, node, params);
}
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  Graph *graph = (Graph *)executable;
  TRACED(cuGraphLaunch, for (size_t i = 0; i < graph->count; i++) run((Function *)graph->nodes[i].params.func, graph->nodes[i].params.kernelParams), executable, stream);
}
