// Code objects. Python loads them; these are the handles that HIP holds.
#include <stdlib.h>

#include "stand_in.h"

typedef struct {
  uint64_t address, size;
} Span;

static uint64_t new_span(uint64_t address, uint64_t size) {
  Span* span = malloc(sizeof *span);
  *span = (Span){address, size};
  return (uint64_t)span;
}

hsa_status_t hsa_code_object_reader_create_from_memory(const void* image, size_t size, hsa_code_object_reader_t* out) {
  ANSWER(uint64_t, new_span((uint64_t)image, size));
}

hsa_status_t hsa_executable_create_alt(hsa_profile_t profile, hsa_default_float_rounding_mode_t rounding,
                                       const char* options, hsa_executable_t* out) {
  ANSWER(uint64_t, new_span(0, 0));
}

hsa_status_t hsa_executable_load_agent_code_object(hsa_executable_t executable, hsa_agent_t agent,
                                                   hsa_code_object_reader_t reader, const char* options,
                                                   hsa_loaded_code_object_t* loaded) {
  const Span* image = (Span*)reader.handle;
  Span* object = (Span*)executable.handle;
  object->address = stand_in_hooks.load((void*)image->address, image->size);
  return object->address ? HSA_STATUS_SUCCESS : HSA_STATUS_ERROR_INVALID_CODE_OBJECT;
}

hsa_status_t hsa_executable_destroy(hsa_executable_t executable) {
  Span* object = (Span*)executable.handle;
  if (object->address && stand_in_hooks.unload) stand_in_hooks.unload(object->address);
  free(object);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_get_symbol_by_name(hsa_executable_t executable, const char* name, const hsa_agent_t* agent,
                                               hsa_executable_symbol_t* out) {
  uint64_t size, address = stand_in_hooks.find_symbol(((Span*)executable.handle)->address, name, &size);
  if (!address) return HSA_STATUS_ERROR_INVALID_SYMBOL_NAME;
  ANSWER(uint64_t, new_span(address, size));
}

hsa_status_t hsa_executable_symbol_get_info(hsa_executable_symbol_t symbol, hsa_executable_symbol_info_t attribute,
                                            void* out) {
  const Span* span = (Span*)symbol.handle;
  switch (attribute) {
    case HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT:
    case HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_ADDRESS: ANSWER(uint64_t, span->address);
    case HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_SIZE: ANSWER(uint32_t, span->size);
    case HSA_EXECUTABLE_SYMBOL_INFO_TYPE: ANSWER(hsa_symbol_kind_t, HSA_SYMBOL_KIND_VARIABLE);
    case HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_DYNAMIC_CALLSTACK: ANSWER(bool, false);
    default: return HSA_STATUS_ERROR_INVALID_ARGUMENT;
  }
}
