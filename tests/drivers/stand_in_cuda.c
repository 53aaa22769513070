// A stand-in for libcuda, compiled against the real cuda.h. Its memory is the host's, and it runs no kernel:
// it records each launch. Like the real driver, it wants the right context to be current.
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PRIMARY ((CUcontext)0x1000)
#define NEEDS_CONTEXT if (stack[depth] != PRIMARY) return stack[depth] ? CUDA_ERROR_INVALID_HANDLE : CUDA_ERROR_INVALID_CONTEXT
#define SUCCEEDS(name, ...) CUresult name(__VA_ARGS__) { NEEDS_CONTEXT; return CUDA_SUCCESS; }

static __thread CUcontext stack[16];
static __thread int depth;
static char launch[1024], tensor_map[512];
static int opted_in, pushes, live;

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
const char *last_launch(void) { return launch; }
const char *last_tensor_map(void) { return tensor_map; }
int push_count(void) { return pushes; }
int live_count(void) { return live; }

CUresult cuInit(unsigned flags) { return setting("STAND_IN_INIT", 0); }
CUresult cuDriverGetVersion(int *version) { *version = setting("STAND_IN_VERSION", 13000); return 0; }
CUresult cuGetErrorName(CUresult error, const char **text) { *text = "CUDA_ERROR_STAND_IN"; return 0; }
CUresult cuGetErrorString(CUresult error, const char **text) { *text = "a planted failure"; return 0; }
CUresult cuDeviceGetCount(int *count) { *count = 1; return 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { *device = index; return 0; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { snprintf(name, size, "Stand-in"); return 0; }
CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice device) { snprintf(id, size, "0000:01:00.0"); return 0; }
CUresult cuDeviceTotalMem(size_t *size, CUdevice device) { *size = 1 << 30; return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 9; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = 0; break;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: *value = 0x7fffffff; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = 227 * 1024; break;
    default: *value = 1024;
  }
  return 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { *context = PRIMARY; return 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = stack[depth]; return 0; }
CUresult cuCtxSetCurrent(CUcontext context) { stack[depth] = context; return 0; }
CUresult cuCtxPushCurrent(CUcontext context) { pushes++; stack[++depth] = context; return 0; }
CUresult cuCtxPopCurrent(CUcontext *context) { *context = stack[depth--]; return 0; }
CUresult cuCtxSynchronize(void) { NEEDS_CONTEXT; return setting("STAND_IN_FAULT", 0); }
SUCCEEDS(cuStreamSynchronize, CUstream stream)
SUCCEEDS(cuThreadExchangeStreamCaptureMode, CUstreamCaptureMode *mode)

CUresult cuMemGetInfo(size_t *free, size_t *total) { NEEDS_CONTEXT; *free = *total = 1 << 30; return 0; }
CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
  NEEDS_CONTEXT;
  if (size > 1 << 30) return CUDA_ERROR_OUT_OF_MEMORY;
  live++;
  return posix_memalign((void **)address, 256, size);
}
CUresult cuMemFree(CUdeviceptr address) { NEEDS_CONTEXT; live--; free((void *)address); return 0; }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
  NEEDS_CONTEXT;
  memcpy((void *)to, from, size);
  return 0;
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
  NEEDS_CONTEXT;
  memcpy(to, (void *)from, size);
  return 0;
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options, void **values) {
  NEEDS_CONTEXT;
  if (!setting("STAND_IN_LOAD", 0)) { *module = malloc(1); live++; return 0; }
  for (unsigned i = 0; i < count; i++)
    if (options[i] == CU_JIT_ERROR_LOG_BUFFER) strcpy(values[i], "ptxas line 7: the JIT's own words");
  return setting("STAND_IN_LOAD", 0);
}
CUresult cuModuleUnload(CUmodule module) { NEEDS_CONTEXT; live--; free(module); return 0; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  NEEDS_CONTEXT;
  *function = (CUfunction)0x123456789abc;
  return 0;
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES ? 16 * 1024 : 1024;
  return 0;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) opted_in = value;
  return 0;
}
// Every kernel here takes only 8-byte parameters.
CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t *offset, size_t *size) {
  *offset = 8 * index;
  *size = 8;
  return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **params, void **extra) {
  NEEDS_CONTEXT;
  if (function != (CUfunction)0x123456789abc || params) return CUDA_ERROR_INVALID_VALUE;
  if (extra[0] != CU_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != CU_LAUNCH_PARAM_BUFFER_SIZE || extra[4] != CU_LAUNCH_PARAM_END)
    return CUDA_ERROR_INVALID_VALUE;
  char *at = launch;
  at += sprintf(at, "{\"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], \"shared\": %u, \"opted_in\": %d, \"stream\": %zu",
                config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX, config->blockDimY,
                config->blockDimZ, config->sharedMemBytes, opted_in, (size_t)config->hStream);
  for (unsigned i = 0; i < config->numAttrs; i++) {
    CUlaunchAttributeValue value = config->attrs[i].value;
    if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      at += sprintf(at, ", \"cluster\": [%u, %u, %u]", value.clusterDim.x, value.clusterDim.y, value.clusterDim.z);
    if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) at += sprintf(at, ", \"cooperative\": %d", value.cooperative);
    if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      at += sprintf(at, ", \"overlap\": %d", value.programmaticStreamSerializationAllowed);
  }
  at += sprintf(at, ", \"data\": \"");
  for (size_t i = 0; i < *(size_t *)extra[3]; i++) at += sprintf(at, "%02x", ((unsigned char *)extra[1])[i]);
  sprintf(at, "\"}");
  return 0;
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                 const cuuint64_t *shape, const cuuint64_t *pitches, const int *lower, const int *upper,
                                 cuuint32_t channels, cuuint32_t pixels, const cuuint32_t *steps,
                                 CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  NEEDS_CONTEXT;
  if ((size_t)map % 64 || rank != 4 || type != CU_TENSOR_MAP_DATA_TYPE_FLOAT16 || swizzle != CU_TENSOR_MAP_SWIZZLE_64B)
    return CUDA_ERROR_INVALID_VALUE;
  memset(map, 0xff, sizeof *map);
  sprintf(tensor_map, "shape %lu %lu %lu %lu pitches %lu %lu %lu lower %d %d upper %d %d box %u %u steps %u %u %u %u",
          shape[0], shape[1], shape[2], shape[3], pitches[0], pitches[1], pitches[2], lower[0], lower[1], upper[0],
          upper[1], channels, pixels, steps[0], steps[1], steps[2], steps[3]);
  return 0;
}
