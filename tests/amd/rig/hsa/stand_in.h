// A stand-in for libhsa-runtime64.so.1, the layer between HIP and the kernel driver: as much of it as HIP calls.
// Memory, code objects and kernels are handed to Python through `stand_in_hooks`.
#pragma once

#include <hsa/amd_hsa_queue.h>
#include <hsa/amd_hsa_signal.h>
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
#include <hsa/hsa_ven_amd_loader.h>

typedef struct {
  const char* target;  // "gfx942:sramecc+:xnack-"
  uint64_t gpus;
  uint64_t (*free_memory)(void);
  uint64_t (*allocate)(uint64_t size);  // 0 if there is no room
  void (*free)(uint64_t address);
  void (*pin)(uint64_t address, uint64_t size);
  void (*unpin)(uint64_t address);
  uint64_t (*load)(const void* image, uint64_t size);  // the object's base, or 0
  void (*unload)(uint64_t base);
  uint64_t (*find_symbol)(uint64_t base, const char* name, uint64_t* size);  // its address, or 0
  void (*dispatch)(const hsa_kernel_dispatch_packet_t* packet, uint64_t gpu);
} Hooks;

// Python clears the functions as it exits, which is before HIP's destructors run.
extern Hooks stand_in_hooks;

enum { CPU_AGENT = 1, FIRST_GPU_AGENT = 2 };
enum { TICKS_A_SECOND = 1000000000 };

// How the *_get_info functions reply.
#define ANSWER(Type, value) return *(Type*)out = (value), HSA_STATUS_SUCCESS

uint64_t now(void);
bool holds(hsa_signal_condition_t condition, hsa_signal_value_t value, hsa_signal_value_t reference);
void complete(hsa_signal_t signal, uint64_t start_time);
void* run_signal_handlers(void* unused);
void* run_queues(void* unused);

// Threads sleep until any signal or queue changes. Read `changes()` first, then look, then wait.
uint64_t changes(void);
void announce_change(void);
void await_change(uint64_t seen);
