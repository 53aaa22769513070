// Mistakes in global memory.
#include "gallery.h"

// global-race: A sum with `+=` in place of `atomicAdd`
BUG(sum_without_atomics) {
  if (FIXED) atomicAdd(y, x[i]);
  else y[0] += x[i];
}

// global-race: One thread of each block adds with `+=`
BUG(blocks_add_plainly) {
  if (t == 0 && FIXED) atomicAdd(y, x[i]);
  if (t == 0 && !FIXED) y[0] += x[i];
}

// global-race: The block's index is left out of an output's
BUG(blocks_overlap) { y[FIXED ? i : t] = x[i]; }

// global-race: A block exchanges through global memory with no barrier
BUG(exchange_in_global) {
  y[256 + i] = x[i];
  if (FIXED) __syncthreads();
  y[i] = y[256 + (i ^ 64)];
}

// global-race: A stencil in place
BUG(stencil_in_place) { y[FIXED ? 512 + i : i] = y[i] + y[i + 1] + x[i]; }

// global-race: `__syncthreads` taken for a barrier of the grid
BUG(barrier_of_one_block) {
  y[256 + i] = x[i];
  __syncthreads();
  y[i] = y[256 + (i ^ (FIXED ? 64 : 128))];
}

// global-race: One block zeroes a sum that others add to
BUG(zeroed_in_the_kernel) {
  float* sum = y + (FIXED ? blockIdx.x : 0);
  if ((FIXED ? t : i) == 0) *sum = 0;
  __syncthreads();
  atomicAdd(sum, x[i]);
}

__device__ void await_flag(volatile int* flag) {
  while (!*flag) {}
  __threadfence();
}

// global-race: A flag is raised with no fence before it
BUG(flag_with_no_fence) {
  if (i == 0) {
    y[1] = x[0];
    if (FIXED) __threadfence();
    *static_cast<volatile int*>(flags) = 1;
  } else if (i == 128) {
    await_flag(flags);
    y[0] = y[1];
  }
}

// global-race: The fence before a flag covers only the block
BUG(fence_of_the_block) {
  if (i == 0) {
    y[1] = x[0];
    if (FIXED) __threadfence();
    else __threadfence_block();
    atomicExch(flags, 1);
  } else if (i == 128) {
    await_flag(flags);
    y[0] = y[1];
  }
}

// global-race: One thread raises the flag for data that its whole block writes
BUG(flag_before_the_others) {
  if (blockIdx.x == 0) {
    y[256 + t] = x[t];
    if (FIXED) __syncthreads();
    if (t == 0) __threadfence(), atomicExch(flags, 1);
  } else {
    await_flag(flags);
    y[t] = y[256 + t];
  }
}

// global-race: The last block sums parts that were not fenced
BUG(last_block) {
  __shared__ bool is_last;
  if (t == 0) {
    y[1 + blockIdx.x] = x[i];
    if (FIXED) __threadfence();
    is_last = atomicAdd(flags, 1) == gridDim.x - 1;
  }
  __syncthreads();
  if (is_last && t == 5) y[0] = y[1] + y[2], *flags = 0;
}

// global-race: A lock is released with no fence
BUG(unlock_with_no_fence) {
  if (t % 32) return;
  while (atomicCAS(flags, 0, 1)) {}
  __threadfence();
  y[0] += x[i];
  if (FIXED) __threadfence();
  atomicExch(flags, 0);
}

// global-race: Each block takes a lock of its own for the same data
BUG(two_locks) {
  int* lock = flags + (FIXED ? 0 : blockIdx.x);
  if (t) return;
  while (atomicCAS(lock, 0, 1)) {}
  __threadfence();
  y[0] += x[i];
  __threadfence();
  atomicExch(lock, 0);
}

// global-race: A relaxed store where a release is needed
BUG(relaxed_for_release) {
  if (i == 0) {
    y[1] = x[0];
    if (FIXED) asm volatile("st.release.gpu.s32 [%0], 1;" ::"l"(flags) : "memory");
    else asm volatile("st.relaxed.gpu.s32 [%0], 1;" ::"l"(flags) : "memory");
  } else if (i == 128) {
    for (int up = 0; !up;) asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(up) : "l"(flags) : "memory");
    y[0] = y[1];
  }
}
