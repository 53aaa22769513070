// A stand-in for libcuda, compiled against the real cuda.h. Its memory is the host's, and it runs no kernel:
// it records each launch. Like the real driver, it wants the right context to be current, lays out a kernel's
// parameters as ptxas does for sm_90, and refuses a launch or a tensor map that an H100 would.
#include <cuda.h>
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PRIMARY ((CUcontext)0x1000)
#define NEEDS_CONTEXT if (stack[depth] != PRIMARY) return stack[depth] ? CUDA_ERROR_INVALID_HANDLE : CUDA_ERROR_INVALID_CONTEXT
#define SUCCEEDS(name, ...) CUresult name(__VA_ARGS__) { NEEDS_CONTEXT; return CUDA_SUCCESS; }

static __thread CUcontext stack[16];
static __thread int depth;
static char launch[16384], tensor_map[512];
static int pushes, live, launches;

enum { MOST_PARAMETERS = 64, MOST_SHARED = 227 * 1024, SHARED_WITHOUT_OPT_IN = 48 * 1024, PARAMETER_BANK = 0x210 };

typedef struct Function {
  struct Function *next;
  size_t count, offset[MOST_PARAMETERS], size[MOST_PARAMETERS], bytes;
  int shared, opted_in, most_threads;
} Function;

typedef struct {
  char *image;
  Function *functions;
} Module;

static int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
const char *last_launch(void) { return launch; }
const char *last_tensor_map(void) { return tensor_map; }
int push_count(void) { return pushes; }
int live_count(void) { return live; }
int launch_count(void) { return launches; }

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
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = MOST_SHARED; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; break;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = 50 << 20; break;
    default: *value = 1024;
  }
  return 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { *context = PRIMARY; return setting("STAND_IN_BUSY", 0); }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = stack[depth]; return 0; }
CUresult cuCtxSetCurrent(CUcontext context) { stack[depth] = context; return 0; }
CUresult cuCtxPushCurrent(CUcontext context) { pushes++; stack[++depth] = context; return 0; }
CUresult cuCtxPopCurrent(CUcontext *context) { *context = stack[depth--]; return 0; }
CUresult cuCtxSynchronize(void) { NEEDS_CONTEXT; return setting("STAND_IN_FAULT", 0); }
SUCCEEDS(cuStreamSynchronize, CUstream stream)
SUCCEEDS(cuThreadExchangeStreamCaptureMode, CUstreamCaptureMode *mode)
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  return 0;
}
CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                const CUgraphNode **nodes, const CUgraphEdgeData **edges, size_t *count) {
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  return 0;
}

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
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t size, CUstream stream) {
  NEEDS_CONTEXT;
  memset((void *)to, byte, size);
  return 0;
}

// The size and alignment in one declaration, such as ".align 64 .b8 name[128]" or ".u64 .ptr .align 1 name".
static size_t declared_size(const char *text, size_t *alignment) {
  unsigned long align = 0, bits = 0, length = 1;
  if (sscanf(text, " .align %lu .%*[bufs]%lu %*[^[,;)][%lu", &align, &bits, &length) < 2) sscanf(text, " .%*[bufs]%lu", &bits);
  *alignment = align ? align : bits / 8;
  return bits / 8 * length;
}

static int read_entry(Function *function, const char *ptx, const char *name) {
  const char *at = ptx;
  size_t alignment, length = strlen(name);
  do {
    if (!(at = strstr(at, ".entry "))) return 0;
    at += strlen(".entry ");
  } while (strncmp(at, name, length) || !strchr("( \n", at[length]));
  const char *body = strchr(at, '{'), *bound = strstr(at, ".maxntid");
  if (bound && bound < body) function->most_threads = atoi(bound + strlen(".maxntid"));
  while ((at = strstr(at + 1, ".param ")) && at < body && function->count < MOST_PARAMETERS) {
    size_t size = declared_size(at + strlen(".param"), &alignment);
    // What is aligned is the place in the constant bank, not the offset.
    size_t offset = (PARAMETER_BANK + function->bytes + alignment - 1) / alignment * alignment - PARAMETER_BANK;
    function->offset[function->count] = offset;
    function->size[function->count++] = size;
    function->bytes = offset + size;
  }
  const char *next = strstr(body, ".entry ");
  for (at = body; (at = strstr(at + 1, ".shared .align")) && (!next || at < next);)
    function->shared += declared_size(at + strlen(".shared"), &alignment);
  return 1;
}

static int read_cubin(Function *function, const char *image, const char *name) {
  enum { SIZED_RECORD = 4, PARAMETER = 0x17 };
  const Elf64_Ehdr *header = (Elf64_Ehdr *)image;
  const Elf64_Shdr *sections = (Elf64_Shdr *)(image + header->e_shoff);
  for (const Elf64_Shdr *section = sections; section < sections + header->e_shnum; section++) {
    const char *title = image + sections[header->e_shstrndx].sh_offset + section->sh_name;
    if (strncmp(title, ".nv.info.", 9) || strcmp(title + 9, name)) continue;
    const unsigned *record = (unsigned *)(image + section->sh_offset), *end = record + section->sh_size / 4;
    for (; record < end; record += 1 + ((*record & 0xff) == SIZED_RECORD ? *record >> 18 : 0)) {
      if ((*record >> 8 & 0xff) != PARAMETER) continue;
      size_t index = record[2] & 0xffff, offset = record[2] >> 16, size = record[3] >> 18;
      if (index >= MOST_PARAMETERS) return 0;
      function->offset[index] = offset;
      function->size[index] = size;
      function->count++;
      if (offset + size > function->bytes) function->bytes = offset + size;
    }
    return 1;
  }
  return 0;
}

static int is_cubin(const char *image) { return !strncmp(image, ELFMAG, SELFMAG); }

static char *copy_of(const char *image) {
  if (!is_cubin(image)) return strdup(image);
  const Elf64_Ehdr *header = (Elf64_Ehdr *)image;
  size_t size = header->e_shoff + header->e_shnum * sizeof(Elf64_Shdr);
  return memcpy(malloc(size), image, size);
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options, void **values) {
  NEEDS_CONTEXT;
  if (!setting("STAND_IN_LOAD", 0)) {
    Module *loaded = calloc(1, sizeof *loaded);
    loaded->image = copy_of(image);
    *module = (CUmodule)loaded;
    live++;
    return 0;
  }
  for (unsigned i = 0; i < count; i++)
    if (options[i] == CU_JIT_ERROR_LOG_BUFFER) strcpy(values[i], "ptxas line 7: the JIT's own words");
  return setting("STAND_IN_LOAD", 0);
}
CUresult cuModuleUnload(CUmodule module) {
  NEEDS_CONTEXT;
  Module *loaded = (Module *)module;
  for (Function *function = loaded->functions, *next; function; function = next) {
    next = function->next;
    free(function);
  }
  free(loaded->image);
  free(loaded);
  live--;
  return 0;
}
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  NEEDS_CONTEXT;
  Module *loaded = (Module *)module;
  Function *found = calloc(1, sizeof *found);
  found->most_threads = 1024;
  found->next = loaded->functions;
  loaded->functions = found;
  *function = (CUfunction)found;
  return (is_cubin(loaded->image) ? read_cubin : read_entry)(found, loaded->image, name) ? 0 : CUDA_ERROR_NOT_FOUND;
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: *value = ((Function *)function)->shared; break;
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = ((Function *)function)->most_threads; break;
    default: *value = 1024;
  }
  return 0;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return 0;
  if (((Function *)function)->shared + value > MOST_SHARED) return CUDA_ERROR_INVALID_VALUE;
  ((Function *)function)->opted_in = value;
  return 0;
}
CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t *offset, size_t *size) {
  const Function *found = (Function *)function;
  if (index >= found->count) return CUDA_ERROR_INVALID_VALUE;
  *offset = found->offset[index];
  *size = found->size[index];
  return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **params, void **extra) {
  NEEDS_CONTEXT;
  const Function *found = (Function *)function;
  if (params) return CUDA_ERROR_INVALID_VALUE;
  if (extra[0] != CU_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != CU_LAUNCH_PARAM_BUFFER_SIZE || extra[4] != CU_LAUNCH_PARAM_END)
    return CUDA_ERROR_INVALID_VALUE;
  // The real driver accepts a buffer that is too short, and the kernel reads garbage.
  if (*(size_t *)extra[3] != found->bytes) return CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
  if (config->sharedMemBytes > (found->opted_in ? found->opted_in : SHARED_WITHOUT_OPT_IN - found->shared))
    return CUDA_ERROR_INVALID_VALUE;
  if (config->blockDimX * config->blockDimY * config->blockDimZ > found->most_threads) return CUDA_ERROR_INVALID_VALUE;
  launches++;
  char *at = launch;
  at += sprintf(at, "{\"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], \"shared\": %u, \"opted_in\": %d, \"stream\": %zu",
                config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX, config->blockDimY,
                config->blockDimZ, config->sharedMemBytes, found->opted_in, (size_t)config->hStream);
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

// The rules of cuda.h for both kinds of map. `row` is the elements of a box's innermost dimension.
static int is_encodable(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address, const cuuint64_t *shape,
                        const cuuint64_t *pitches, const cuuint32_t *steps, cuuint32_t row, CUtensorMapSwizzle swizzle) {
  static const int element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  if ((size_t)map % 64 || (size_t)address % 16 || rank < 1 || rank > 5 || type > CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ) return 0;
  for (unsigned i = 0; i < rank; i++) {
    if (!shape[i] || shape[i] > 1ull << 32 || !steps[i] || steps[i] > 8) return 0;
    if (i && (pitches[i - 1] % 16 || pitches[i - 1] >> 40)) return 0;
  }
  if (!row || row > 256 || row * element_bytes[type] % 16 || (swizzle && row * element_bytes[type] > 16 << swizzle)) return 0;
  memset(map, 0xff, sizeof *map);
  memcpy(map, &address, sizeof address);
  return 1;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *pitches, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  NEEDS_CONTEXT;
  if (!is_encodable(map, type, rank, address, shape, pitches, steps, box[0], swizzle)) return CUDA_ERROR_INVALID_VALUE;
  for (unsigned i = 0; i < rank; i++)
    if (!box[i] || box[i] > 256) return CUDA_ERROR_INVALID_VALUE;
  return 0;
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                 const cuuint64_t *shape, const cuuint64_t *pitches, const int *lower, const int *upper,
                                 cuuint32_t channels, cuuint32_t pixels, const cuuint32_t *steps,
                                 CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  NEEDS_CONTEXT;
  if (rank < 3 || !pixels || pixels > 1024 || !is_encodable(map, type, rank, address, shape, pitches, steps, channels, swizzle))
    return CUDA_ERROR_INVALID_VALUE;
  const int reach = rank == 3 ? 1 << 15 : rank == 4 ? 1 << 7 : 1 << 4;
  for (unsigned i = 0; i < rank - 2; i++)
    if (lower[i] < -reach || lower[i] >= reach || upper[i] < -reach || upper[i] >= reach) return CUDA_ERROR_INVALID_VALUE;
  if (rank != 4) return 0;
  sprintf(tensor_map, "shape %lu %lu %lu %lu pitches %lu %lu %lu lower %d %d upper %d %d box %u %u steps %u %u %u %u type %d swizzle %d",
          shape[0], shape[1], shape[2], shape[3], pitches[0], pitches[1], pitches[2], lower[0], lower[1], upper[0],
          upper[1], channels, pixels, steps[0], steps[1], steps[2], steps[3], type, swizzle);
  return 0;
}
