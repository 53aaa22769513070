// Mistakes among the threads of one block.
#include <cuda_pipeline.h>

#include "gallery.h"

// shared-race: No barrier between a write and a read
BUG(missing_barrier) {
  __shared__ float s[128];
  s[t] = x[i];
  if (FIXED) __syncthreads();
  y[i] = s[127 - t];
}

// shared-race: A loop refills its tile with no second barrier
BUG(tile_refilled) {
  __shared__ float s[128];
  for (int round = 0; round < n / 32; ++round) {
    s[t] = x[round * 128 + t];
    __syncthreads();
    y[i] += s[127 - t];
    if (FIXED) __syncthreads();
  }
}

// shared-race: A histogram in shared memory with `+=`
BUG(shared_histogram) {
  __shared__ float s[128];
  s[t] = 0;
  __syncthreads();
  if (FIXED) atomicAdd(&s[t % 8], x[i]);
  else s[t % 8] += x[i];
  __syncthreads();
  y[i] = s[t];
}

// shared-race: `__threadfence_block` in place of a barrier
BUG(fence_for_barrier) {
  __shared__ float s[128];
  s[t] = x[i];
  if (FIXED) __syncthreads();
  else __threadfence_block();
  y[i] = s[127 - t];
}

// shared-race: `volatile` in place of a barrier
BUG(volatile_for_barrier) {
  __shared__ volatile float s[128];
  s[t] = x[i];
  if (FIXED) __syncthreads();
  y[i] = s[127 - t];
}

// shared-race: A warp's reduction in `volatile` memory with no `__syncwarp`
BUG(warp_synchronous) {
  __shared__ volatile float s[128];
  s[t] = x[i];
  __syncthreads();
  for (int step = 16; step; step /= 2) {
    if (t % 32 < step) s[t] = s[t] + s[t + step];
    if (FIXED) __syncwarp();
  }
  y[i] = s[t];
}

// shared-race: `__syncwarp` of each half, with data that crosses them
BUG(syncwarp_of_halves) {
  __shared__ float s[128];
  s[t] = x[i];
  __syncwarp(t & 16 ? 0xffff0000 : 0xffff);
  y[i] = s[t ^ (FIXED ? 8 : 16)];
}

// shared-race: `__syncwarp`, with data that crosses warps
BUG(syncwarp_across_warps) {
  __shared__ float s[128];
  s[t] = x[i];
  __syncwarp();
  y[i] = s[t ^ (FIXED ? 16 : 32)];
}

// shared-race: A shuffle in place of `__syncwarp`
BUG(shuffle_for_syncwarp) {
  __shared__ float s[128];
  s[t] = x[i];
  const float first = __shfl_sync(kAll, x[i], 0);
  if (FIXED) __syncwarp();
  y[i] = first + s[t ^ 1];
}

// shared-race: A named barrier of the wrong pair of warps
BUG(wrong_named_barrier) {
  __shared__ float s[128];
  s[t] = x[i];
  asm volatile("bar.sync %0, 64;" ::"r"(1 + t / 64) : "memory");
  y[i] = s[t ^ (FIXED ? 32 : 64)];
}

// shared-race: An `mbarrier` arrival with no wait
BUG(arrival_with_no_wait) {
  __shared__ float s[128];
  __shared__ Barrier barrier;
  barrier.start(128);
  s[t] = x[i];
  barrier.arrive();
  if (FIXED) barrier.wait(0);
  y[i] = s[127 - t];
}

// shared-race: A write after its thread's `mbarrier` arrival
BUG(write_after_arrival) {
  __shared__ float s[128];
  __shared__ Barrier barrier;
  barrier.start(128);
  if (FIXED) s[t] = x[i];
  barrier.arrive();
  if (!FIXED) s[t] = x[i];
  barrier.wait(0);
  y[i] = s[127 - t];
}

// shared-race: An `mbarrier` used with no barrier after its `init`
BUG(early_mbarrier) {
  __shared__ Barrier barrier;
  if (t == 0) barrier.init(128);
  if (FIXED) __syncthreads();
  else __syncwarp();
  barrier.arrive();
  barrier.wait(0);
  y[i] = x[i];
}

// async-race: `cp.async` read before its wait
BUG(copy_not_awaited) {
  __shared__ float s[128];
  __pipeline_memcpy_async(s + t, x + i, 4);
  __pipeline_commit();
  if (FIXED) __pipeline_wait_prior(0);
  __syncthreads();
  y[i] = s[127 - t];
}

// divergent-barrier: Warps at different `__syncthreads`
BUG(different_barriers) {
  __shared__ float s[128];
  s[t] = x[i];
  if (FIXED) __syncthreads();
  if (t < 64) {
    if (!FIXED) __syncthreads();
    y[i] = s[t + 64];
  } else {
    atomicAdd(flags, 1);
    if (!FIXED) __syncthreads();
  }
}

// uninitialised: A block's maximum reads slots that no warp wrote
BUG(unwritten_slots) {
  __shared__ float s[32];
  if (t % 32 == 0) s[t / 32] = x[i];
  __syncthreads();
  float largest = !FIXED || t % 32 < n / 32 ? s[t % 32] : 0;
  for (int step = 16; step; step /= 2) largest = fmaxf(largest, __shfl_xor_sync(kAll, largest, step));
  y[i] = largest;
}

// uninitialised: A counter in shared memory that was never zeroed
BUG(counter_not_zeroed) {
  __shared__ int count;
  if (FIXED && t == 0) count = 0;
  __syncthreads();
  atomicAdd(&count, 1);
  __syncthreads();
  y[i] = count;
}

// uninitialised: A stencil's halo is not filled
BUG(unfilled_halo) {
  __shared__ float s[129];
  s[t] = x[i];
  if (FIXED && t == 0) s[128] = 0;
  __syncthreads();
  y[i] = s[t] + s[t + 1];
}

// uninitialised: A local array is filled only in part
BUG(unwritten_local) {
  float own[8];
  for (int k = 0; k < n / (FIXED ? 16 : 32); ++k) own[k] = x[i + k];
  y[i] = own[t % 8];
}

// shared-overrun: One `__shared__` array runs into the next
BUG(into_the_next_array) {
  __shared__ float first[128], second[128];
  first[t] = x[i], second[t] = x[i + 1];
  __syncthreads();
  y[i] = first[FIXED ? (t + 1) % n : t + n / 128] + second[127 - t];
}

// shared-overrun: An index of -1 reaches the array before
BUG(into_the_previous_array) {
  __shared__ float first[128], second[128];
  first[t] = x[i], second[t] = x[i + 1];
  __syncthreads();
  y[i] = first[127 - t] + second[FIXED ? (t + 127) % n : t - n / 128];
}

// shared-overrun: A function that is not inlined runs past the array that it was passed
BUG(passed_pointer) {
  __shared__ float a[128], b[128];
  struct Helper {
    __device__ __noinline__ static void put(float* to, int at, float value) { to[at] = value; }
  };
  Helper::put(b, t, x[i]);
  __syncthreads();
  Helper::put(a, t + !FIXED, x[i]);
  __syncthreads();
  y[i] = a[t | 1] + b[t];
}

// warp-mask: A shuffle reads a lane outside its mask
BUG(source_outside_mask) {
  if (t % 32 < 16) y[i] = __shfl_down_sync(0xffff, x[i], 8, FIXED ? 16 : 32);
}

// warp-mask: A shuffle reads a lane that has exited
BUG(source_has_exited) {
  if (!FIXED && t >= n - 8) return;
  float sum = t < n - 8 ? x[i] : 0;
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(kAll, sum, step);
  y[i] = sum;
}

// warp-mask: A lane votes with a mask that leaves it out
BUG(lane_outside_own_mask) { y[i] = __ballot_sync(FIXED ? kAll : n * 512 - 1, x[i] > 0); }

// warp-mask: A lane calls `__syncwarp` with a mask that leaves it out
BUG(syncwarp_without_itself) {
  __syncwarp(FIXED ? kAll : n * 512 - 1);
  y[i] = x[i];
}

// fault: A read past the end of an argument
BUG(past_the_end) { y[i] = x[4096 - 256 + i + !FIXED]; }

// fault: A misaligned vector load
BUG(misaligned_vector) {
  const float4 four = *reinterpret_cast<const float4*>(x + 4 * i + (FIXED ? 0 : n / 128));
  y[i] = four.x + four.y + four.z + four.w;
}
