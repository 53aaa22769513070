// AQL queues, and the thread that plays the command processor.
#include <stdlib.h>

#include "stand_in.h"

enum { MAX_QUEUES = 256, PACKET_BYTES = 64, BARRIER_SIGNALS = 5 };

static struct {
  amd_queue_t queue;
  uint64_t gpu;
} queues[MAX_QUEUES];
static _Atomic int queues_claimed;

hsa_status_t hsa_queue_create(hsa_agent_t agent, uint32_t size, hsa_queue_type32_t type,
                              void (*on_error)(hsa_status_t, hsa_queue_t*, void*), void* data, uint32_t scratch_size,
                              uint32_t lds_size, hsa_queue_t** out) {
  int index = queues_claimed++;
  if (index >= MAX_QUEUES) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;
  hsa_kernel_dispatch_packet_t* ring = aligned_alloc(PACKET_BYTES, size * PACKET_BYTES);
  for (uint32_t i = 0; i < size; ++i) ring[i] = (hsa_kernel_dispatch_packet_t){.header = HSA_PACKET_TYPE_INVALID};
  hsa_queue_t* queue = &queues[index].queue.hsa_queue;
  *queue = (hsa_queue_t){
      .type = type, .features = HSA_QUEUE_FEATURE_KERNEL_DISPATCH, .base_address = ring, .size = size, .id = index};
  hsa_signal_create(0, 0, NULL, &queue->doorbell_signal);
  queues[index].gpu = agent.handle - FIRST_GPU_AGENT;
  ANSWER(hsa_queue_t*, queue);
}

uint64_t hsa_queue_add_write_index_screlease(const hsa_queue_t* queue, uint64_t count) {
  return __atomic_fetch_add(&((amd_queue_t*)queue)->write_dispatch_id, count, __ATOMIC_SEQ_CST);
}

uint64_t hsa_queue_load_write_index_relaxed(const hsa_queue_t* queue) {
  return __atomic_load_n(&((amd_queue_t*)queue)->write_dispatch_id, __ATOMIC_SEQ_CST);
}

uint64_t hsa_queue_load_read_index_relaxed(const hsa_queue_t* queue) {
  return __atomic_load_n(&((amd_queue_t*)queue)->read_dispatch_id, __ATOMIC_SEQ_CST);
}

uint64_t hsa_queue_load_read_index_scacquire(const hsa_queue_t* queue) {
  return hsa_queue_load_read_index_relaxed(queue);
}

static bool barrier_is_open(const hsa_barrier_and_packet_t* barrier) {
  for (int i = 0; i < BARRIER_SIGNALS; ++i)
    if (barrier->dep_signal[i].handle && hsa_signal_load_relaxed(barrier->dep_signal[i])) return false;
  return true;
}

static bool value_barrier_is_open(const hsa_amd_barrier_value_packet_t* barrier) {
  return !barrier->signal.handle ||
         holds(barrier->cond, hsa_signal_load_relaxed(barrier->signal) & barrier->mask, barrier->value);
}

// Finishes the queue's next packet, if there is one and it need not wait.
static void advance(amd_queue_t* queue, uint64_t gpu) {
  uint64_t next = queue->read_dispatch_id;
  if (next == hsa_queue_load_write_index_relaxed(&queue->hsa_queue)) return;
  hsa_kernel_dispatch_packet_t* ring = queue->hsa_queue.base_address;
  hsa_kernel_dispatch_packet_t* packet = &ring[next % queue->hsa_queue.size];
  uint64_t start = now();
  switch ((uint8_t)__atomic_load_n(&packet->header, __ATOMIC_SEQ_CST)) {
    case HSA_PACKET_TYPE_KERNEL_DISPATCH:
      if (stand_in_hooks.dispatch) stand_in_hooks.dispatch(packet, gpu);
      break;
    case HSA_PACKET_TYPE_BARRIER_AND:
      if (!barrier_is_open((void*)packet)) return;
      break;
    case HSA_PACKET_TYPE_VENDOR_SPECIFIC:
      if (!value_barrier_is_open((void*)packet)) return;
      break;
    default: return;  // not written yet
  }
  hsa_signal_t completion = packet->completion_signal;
  __atomic_store_n(&packet->header, HSA_PACKET_TYPE_INVALID, __ATOMIC_SEQ_CST);
  __atomic_store_n(&queue->read_dispatch_id, next + 1, __ATOMIC_SEQ_CST);
  complete(completion, start);
  announce_change();
}

void* run_queues(void* unused) {
  for (;;) {
    uint64_t seen = changes();
    for (int i = 0; i < queues_claimed && i < MAX_QUEUES; ++i) advance(&queues[i].queue, queues[i].gpu);
    await_change(seen);
  }
}
