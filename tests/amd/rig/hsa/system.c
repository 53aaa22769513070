// The agents and what they say of themselves.
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "stand_in.h"

Hooks stand_in_hooks;

static const char ISA_PREFIX[] = "amdgcn-amd-amdhsa--";

static void start_threads(void) {
  pthread_t thread;
  pthread_create(&thread, NULL, run_queues, NULL);
  pthread_create(&thread, NULL, run_signal_handlers, NULL);
}

hsa_status_t hsa_init(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start_threads);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_status_string(hsa_status_t status, const char** out) { ANSWER(const char*, "stand-in HSA error"); }

hsa_status_t hsa_system_get_info(hsa_system_info_t attribute, void* out) {
  switch (attribute) {
    case HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY: ANSWER(uint64_t, TICKS_A_SECOND);
    case HSA_SYSTEM_INFO_TIMESTAMP: ANSWER(uint64_t, now());
    default: ANSWER(bool, false);
  }
}

static hsa_status_t host_address(const void* device_address, const void** out) { ANSWER(const void*, device_address); }

hsa_status_t hsa_system_get_major_extension_table(uint16_t extension, uint16_t version, size_t size, void* table) {
  memset(table, 0, size);
  if (extension == HSA_EXTENSION_AMD_LOADER)
    ((hsa_ven_amd_loader_1_00_pfn_t*)table)->hsa_ven_amd_loader_query_host_address = host_address;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_system_extension_supported(uint16_t extension, uint16_t major, uint16_t minor, bool* out) {
  ANSWER(bool, false);
}

hsa_status_t hsa_agent_extension_supported(uint16_t extension, hsa_agent_t agent, uint16_t major, uint16_t minor,
                                           bool* out) {
  ANSWER(bool, false);
}

hsa_status_t hsa_iterate_agents(hsa_status_t (*visit)(hsa_agent_t, void*), void* data) {
  hsa_status_t status = HSA_STATUS_SUCCESS;
  for (uint64_t agent = CPU_AGENT; !status && agent < FIRST_GPU_AGENT + stand_in_hooks.gpus; ++agent)
    status = visit((hsa_agent_t){agent}, data);
  return status;
}

hsa_status_t hsa_agent_iterate_isas(hsa_agent_t agent, hsa_status_t (*visit)(hsa_isa_t, void*), void* data) {
  return visit((hsa_isa_t){1}, data);
}

hsa_status_t hsa_isa_get_info_alt(hsa_isa_t isa, hsa_isa_info_t attribute, void* out) {
  if (attribute == HSA_ISA_INFO_NAME_LENGTH) ANSWER(uint32_t, sizeof ISA_PREFIX + strlen(stand_in_hooks.target));
  sprintf(out, "%s%s", ISA_PREFIX, stand_in_hooks.target);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_agent_get_info(hsa_agent_t agent, hsa_agent_info_t attribute, void* out) {
  switch ((int)attribute) {
    case HSA_AGENT_INFO_NAME: sscanf(stand_in_hooks.target, "%20[^:]", (char*)out); break;
    case HSA_AMD_AGENT_INFO_PRODUCT_NAME: strcpy(out, "Emulated (not a GPU)"); break;
    case HSA_AMD_AGENT_INFO_UUID: sprintf(out, "GPU-%016lx", agent.handle); break;
    case HSA_AGENT_INFO_WORKGROUP_MAX_DIM: memcpy(out, (uint16_t[]){1024, 1024, 1024}, 3 * sizeof(uint16_t)); break;
    case HSA_AGENT_INFO_CACHE_SIZE: memcpy(out, (uint32_t[]){32 << 10, 1 << 20, 0, 0}, 4 * sizeof(uint32_t)); break;
    case HSA_AGENT_INFO_EXTENSIONS: memset(out, 0, 128); break;
    case HSA_AMD_AGENT_INFO_HDP_FLUSH: memset(out, 0, sizeof(hsa_amd_hdp_flush_t)); break;
    case HSA_AGENT_INFO_DEVICE:
      ANSWER(hsa_device_type_t, agent.handle == CPU_AGENT ? HSA_DEVICE_TYPE_CPU : HSA_DEVICE_TYPE_GPU);
    case HSA_AGENT_INFO_WAVEFRONT_SIZE: ANSWER(uint32_t, strncmp(stand_in_hooks.target, "gfx9", 4) ? 32 : 64);
    case HSA_AGENT_INFO_WORKGROUP_MAX_SIZE: ANSWER(uint32_t, 1024);
    case HSA_AGENT_INFO_QUEUE_MAX_SIZE: ANSWER(uint32_t, 1 << 17);
    case HSA_AGENT_INFO_VERSION_MAJOR:
    case HSA_AGENT_INFO_VERSION_MINOR: ANSWER(uint16_t, 1);
    case HSA_AMD_AGENT_INFO_BDFID: ANSWER(uint32_t, agent.handle << 8);
    case HSA_AMD_AGENT_INFO_MAX_CLOCK_FREQUENCY:
    case HSA_AMD_AGENT_INFO_MEMORY_MAX_FREQUENCY:
    case HSA_AMD_AGENT_INFO_MEMORY_WIDTH: ANSWER(uint32_t, 1024);
    case HSA_AMD_AGENT_INFO_CACHELINE_SIZE: ANSWER(uint32_t, 64);
    case HSA_AMD_AGENT_INFO_MAX_WAVES_PER_CU: ANSWER(uint32_t, 32);
    case HSA_AMD_AGENT_INFO_COMPUTE_UNIT_COUNT:
    case HSA_AMD_AGENT_INFO_COOPERATIVE_COMPUTE_UNIT_COUNT:
    case HSA_AMD_AGENT_INFO_NUM_SIMDS_PER_CU: ANSWER(uint32_t, 4);
    case HSA_AMD_AGENT_INFO_NUM_SDMA_ENG: ANSWER(uint32_t, 2);
    case HSA_AMD_AGENT_INFO_MEMORY_PROPERTIES: ANSWER(uint64_t, 0);
    case HSA_AMD_AGENT_INFO_MEMORY_AVAIL: ANSWER(uint64_t, stand_in_hooks.free_memory());
    case HSA_AMD_AGENT_INFO_TIMESTAMP_FREQUENCY: ANSWER(uint64_t, TICKS_A_SECOND);
    case HSA_AMD_AGENT_INFO_COOPERATIVE_QUEUES: ANSWER(bool, true);
    case HSA_AMD_AGENT_INFO_SVM_DIRECT_HOST_ACCESS: ANSWER(bool, false);
    default: ANSWER(uint32_t, 0);
  }
  return HSA_STATUS_SUCCESS;
}
