// Memory pools and copies. All of it is host memory.
#include <string.h>

#include "stand_in.h"

// Each agent has three pools.
enum { HOST_FINE = 1, HOST_ARGUMENTS, HOST_COARSE, DEVICE_COARSE, DEVICE_FINE, LDS };
enum { POOLS_AN_AGENT = 3, PAGE_BYTES = 4096, LDS_BYTES = 64 << 10 };
static const size_t POOL_BYTES = 4ull << 30;

hsa_status_t hsa_amd_agent_iterate_memory_pools(hsa_agent_t agent, hsa_status_t (*visit)(hsa_amd_memory_pool_t, void*),
                                                void* data) {
  uint64_t first = agent.handle == CPU_AGENT ? HOST_FINE : DEVICE_COARSE;
  hsa_status_t status = HSA_STATUS_SUCCESS;
  for (uint64_t pool = first; !status && pool < first + POOLS_AN_AGENT; ++pool)
    status = visit((hsa_amd_memory_pool_t){pool}, data);
  return status;
}

static uint32_t pool_flags(uint64_t pool) {
  switch (pool) {
    case HOST_ARGUMENTS:
      return HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT | HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED;
    case HOST_FINE:
    case DEVICE_FINE: return HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED;
    default: return HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED;
  }
}

hsa_status_t hsa_amd_memory_pool_get_info(hsa_amd_memory_pool_t pool, hsa_amd_memory_pool_info_t attribute, void* out) {
  switch (attribute) {
    case HSA_AMD_MEMORY_POOL_INFO_SEGMENT:
      ANSWER(hsa_amd_segment_t, pool.handle == LDS ? HSA_AMD_SEGMENT_GROUP : HSA_AMD_SEGMENT_GLOBAL);
    case HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS: ANSWER(uint32_t, pool_flags(pool.handle));
    case HSA_AMD_MEMORY_POOL_INFO_SIZE: ANSWER(size_t, pool.handle == LDS ? LDS_BYTES : POOL_BYTES);
    default: ANSWER(size_t, PAGE_BYTES);  // granules and alignments
  }
}

hsa_status_t hsa_amd_agent_memory_pool_get_info(hsa_agent_t agent, hsa_amd_memory_pool_t pool,
                                                hsa_amd_agent_memory_pool_info_t attribute, void* out) {
  bool hidden = agent.handle == CPU_AGENT && pool.handle >= DEVICE_COARSE;
  switch (attribute) {
    case HSA_AMD_AGENT_MEMORY_POOL_INFO_LINK_INFO:
      ANSWER(hsa_amd_memory_pool_link_info_t,
             (hsa_amd_memory_pool_link_info_t){.link_type = HSA_AMD_LINK_INFO_TYPE_PCIE});
    case HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS:
      ANSWER(hsa_amd_memory_pool_access_t,
             hidden ? HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED : HSA_AMD_MEMORY_POOL_ACCESS_ALLOWED_BY_DEFAULT);
    default: ANSWER(uint32_t, 1);  // hops
  }
}

hsa_status_t hsa_amd_memory_pool_allocate(hsa_amd_memory_pool_t pool, size_t size, uint32_t flags, void** out) {
  *out = stand_in_hooks.allocate ? (void*)stand_in_hooks.allocate(size) : NULL;
  return *out ? HSA_STATUS_SUCCESS : HSA_STATUS_ERROR_OUT_OF_RESOURCES;
}

hsa_status_t hsa_amd_memory_pool_free(void* address) {
  if (stand_in_hooks.free) stand_in_hooks.free((uint64_t)address);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_lock_to_pool(void* host, size_t size, hsa_agent_t* agents, int count,
                                         hsa_amd_memory_pool_t pool, uint32_t flags, void** out) {
  stand_in_hooks.pin((uint64_t)host, size);
  ANSWER(void*, host);
}

hsa_status_t hsa_amd_memory_unlock(void* host) {
  if (stand_in_hooks.unpin) stand_in_hooks.unpin((uint64_t)host);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_pointer_info(const void* address, hsa_amd_pointer_info_t* info, void* (*allocate)(size_t),
                                  uint32_t* count, hsa_agent_t** agents) {
  info->type = HSA_EXT_POINTER_TYPE_UNKNOWN;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_memory_copy(void* to, const void* from, size_t size) {
  memcpy(to, from, size);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_async_copy(void* to, hsa_agent_t to_agent, const void* from, hsa_agent_t from_agent,
                                       size_t size, uint32_t count, const hsa_signal_t* after, hsa_signal_t done) {
  for (uint32_t i = 0; i < count; ++i)
    hsa_signal_wait_scacquire(after[i], HSA_SIGNAL_CONDITION_EQ, 0, UINT64_MAX, HSA_WAIT_STATE_BLOCKED);
  uint64_t start = now();
  memcpy(to, from, size);
  complete(done, start);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_memory_async_copy_on_engine(void* to, hsa_agent_t to_agent, const void* from,
                                                 hsa_agent_t from_agent, size_t size, uint32_t count,
                                                 const hsa_signal_t* after, hsa_signal_t done,
                                                 hsa_amd_sdma_engine_id_t engine, bool force) {
  return hsa_amd_memory_async_copy(to, to_agent, from, from_agent, size, count, after, done);
}

hsa_status_t hsa_amd_memory_copy_engine_status(hsa_agent_t to, hsa_agent_t from, uint32_t* out) {
  ANSWER(uint32_t, HSA_AMD_SDMA_ENGINE_0 | HSA_AMD_SDMA_ENGINE_1);
}
