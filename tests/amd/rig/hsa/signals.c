// Signals, and the handlers that wait on them.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "stand_in.h"

static pthread_mutex_t change_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static _Atomic uint64_t change_count;

uint64_t changes(void) { return change_count; }

void announce_change(void) {
  pthread_mutex_lock(&change_lock);
  ++change_count;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&change_lock);
}

void await_change(uint64_t seen) {
  pthread_mutex_lock(&change_lock);
  while (change_count == seen) pthread_cond_wait(&changed, &change_lock);
  pthread_mutex_unlock(&change_lock);
}

uint64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (uint64_t)time.tv_sec * TICKS_A_SECOND + time.tv_nsec;
}

bool holds(hsa_signal_condition_t condition, hsa_signal_value_t value, hsa_signal_value_t reference) {
  switch (condition) {
    case HSA_SIGNAL_CONDITION_EQ: return value == reference;
    case HSA_SIGNAL_CONDITION_NE: return value != reference;
    case HSA_SIGNAL_CONDITION_LT: return value < reference;
    default: return value >= reference;
  }
}

static amd_signal_t* record(hsa_signal_t signal) { return (amd_signal_t*)signal.handle; }

hsa_status_t hsa_signal_create(hsa_signal_value_t value, uint32_t count, const hsa_agent_t* agents, hsa_signal_t* out) {
  amd_signal_t* signal = aligned_alloc(AMD_SIGNAL_ALIGN_BYTES, sizeof *signal);
  *signal = (amd_signal_t){.kind = AMD_SIGNAL_KIND_USER, .value = value};
  ANSWER(hsa_signal_t, (hsa_signal_t){(uint64_t)signal});
}

hsa_status_t hsa_amd_signal_create(hsa_signal_value_t value, uint32_t count, const hsa_agent_t* agents, uint64_t flags,
                                   hsa_signal_t* out) {
  return hsa_signal_create(value, count, agents, out);
}

hsa_signal_value_t hsa_signal_load_relaxed(hsa_signal_t signal) {
  return __atomic_load_n(&record(signal)->value, __ATOMIC_SEQ_CST);
}

void hsa_signal_store_relaxed(hsa_signal_t signal, hsa_signal_value_t value) {
  __atomic_store_n(&record(signal)->value, value, __ATOMIC_SEQ_CST);
  announce_change();
}

void hsa_signal_add_relaxed(hsa_signal_t signal, hsa_signal_value_t value) {
  __atomic_fetch_add(&record(signal)->value, value, __ATOMIC_SEQ_CST);
  announce_change();
}

void hsa_signal_store_screlease(hsa_signal_t signal, hsa_signal_value_t value) {
  hsa_signal_store_relaxed(signal, value);
}

void hsa_signal_silent_store_relaxed(hsa_signal_t signal, hsa_signal_value_t value) {
  hsa_signal_store_relaxed(signal, value);
}

void hsa_signal_subtract_relaxed(hsa_signal_t signal, hsa_signal_value_t value) {
  hsa_signal_add_relaxed(signal, -value);
}

hsa_signal_value_t hsa_signal_wait_scacquire(hsa_signal_t signal, hsa_signal_condition_t condition,
                                             hsa_signal_value_t reference, uint64_t timeout, hsa_wait_state_t state) {
  for (;;) {
    uint64_t seen = changes();
    hsa_signal_value_t value = hsa_signal_load_relaxed(signal);
    // A wait may return early, and HIP follows a short one with an endless one.
    if (holds(condition, value, reference) || timeout < TICKS_A_SECOND) return value;
    await_change(seen);
  }
}

void complete(hsa_signal_t signal, uint64_t start_time) {
  if (!signal.handle) return;
  record(signal)->start_ts = start_time;
  record(signal)->end_ts = now();
  hsa_signal_subtract_relaxed(signal, 1);
}

hsa_status_t hsa_amd_profiling_get_dispatch_time(hsa_agent_t agent, hsa_signal_t signal,
                                                 hsa_amd_profiling_dispatch_time_t* time) {
  time->start = record(signal)->start_ts;
  time->end = record(signal)->end_ts;
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_amd_profiling_get_async_copy_time(hsa_signal_t signal, hsa_amd_profiling_async_copy_time_t* time) {
  time->start = record(signal)->start_ts;
  time->end = record(signal)->end_ts;
  return HSA_STATUS_SUCCESS;
}

typedef struct Handler {
  hsa_signal_t signal;
  hsa_signal_condition_t condition;
  hsa_signal_value_t reference;
  hsa_amd_signal_handler function;
  void* data;
  struct Handler* next;
} Handler;

// Any thread appends, and only the handlers' own thread removes.
static Handler* handlers;
static pthread_mutex_t handlers_lock = PTHREAD_MUTEX_INITIALIZER;

hsa_status_t hsa_amd_signal_async_handler(hsa_signal_t signal, hsa_signal_condition_t condition,
                                          hsa_signal_value_t reference, hsa_amd_signal_handler function, void* data) {
  Handler* handler = malloc(sizeof *handler);
  *handler = (Handler){signal, condition, reference, function, data, NULL};
  pthread_mutex_lock(&handlers_lock);
  Handler** end = &handlers;
  while (*end) end = &(*end)->next;
  *end = handler;
  pthread_mutex_unlock(&handlers_lock);
  announce_change();
  return HSA_STATUS_SUCCESS;
}

static bool wants_more(const Handler* handler) {
  hsa_signal_value_t value = hsa_signal_load_relaxed(handler->signal);
  if (!holds(handler->condition, value, handler->reference)) return true;
  pthread_mutex_unlock(&handlers_lock);
  bool again = handler->function(value, handler->data);
  pthread_mutex_lock(&handlers_lock);
  return again;
}

void* run_signal_handlers(void* unused) {
  for (;;) {
    uint64_t seen = changes();
    pthread_mutex_lock(&handlers_lock);
    for (Handler** link = &handlers; *link;) {
      Handler* handler = *link;
      if (wants_more(handler)) {
        link = &handler->next;
      } else {
        *link = handler->next;
        free(handler);
      }
    }
    pthread_mutex_unlock(&handlers_lock);
    await_change(seen);
  }
}
