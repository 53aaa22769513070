// Adding up a value from each of a block's threads, in a fixed order.
#pragma once
#include "common/divisor.h"
#include "common/elements.h"

namespace rc {

// Thread t is in lane t % lanes, a power of two. The first `lanes` threads get the totals of their lanes.
template <int Threads, class S, int N> RC_DEVICE void add_across_block(S (&sums)[N], u32 lanes) {
  RC_SHARED S passed[N][Threads];
  const u32 thread = thread_index();
  // In each round the upper half of the threads that remain hand their sums to the lower half.
  RC_ROLLED for (u32 half = Threads / 2; half >= lanes; half /= 2) {
    if (thread >= half && thread < 2 * half) {
      RC_UNROLL for (int i = 0; i < N; ++i) passed[i][thread] = sums[i];
    }
    sync_block();
    if (thread < half) {
      RC_UNROLL for (int i = 0; i < N; ++i) sums[i] += passed[i][thread + half];
    }
  }
}

}  // namespace rc
