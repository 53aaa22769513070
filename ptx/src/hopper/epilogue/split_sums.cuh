// Adding up a tile whose reduction was split between blocks.
#pragma once
#include "hopper/instructions/sync.cuh"
#include "hopper/step.cuh"

namespace rc {

// Leaves this warpgroup's sums in global memory. The last of `splits` to arrive gets true, and the total in `sums`.
// It adds the parts in their own order, whoever came first, so every run gives the same bits.
RC_DEVICE bool combine_splits(Sums (&sums)[BLOCKS], void* partials, u32* arrivals, u32 tile, u32 split, u32 splits,
                              int group) {
  using Quad = Pack<Sum<Input>, 4>;
  constexpr int kQuads = kSums / 4, kPart = BLOCKS * kQuads * kWarpgroup;
  const int thread = threadIdx.x % kWarpgroup;
  uint4* parts = static_cast<uint4*>(partials) + u64(tile) * splits * kPart + thread;
  RC_UNROLL for (int i = 0; i < BLOCKS * kQuads; ++i) {
    const Sum<Input>* own = sums[i / kQuads] + i % kQuads * 4;
    __stcg(parts + split * kPart + i * kWarpgroup, bit_cast<uint4>(Quad{own[0], own[1], own[2], own[3]}));
  }
  sync_warpgroup(group);
  u32 earlier = 0;
  if (thread == 0) {  // The counter wraps to zero, ready for the next launch.
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(arrivals + tile), "r"(splits - 1)
                 : "memory");
  }
  // Without the vote, ptxas takes the branch for a divergent one and serialises every wgmma.
  if (!__any_sync(~0u, any_in_warpgroup(group, thread == 0 && earlier == splits - 1))) return false;
  clear(sums);
  RC_ROLLED for (u32 part = 0; part < splits; ++part) {
    RC_UNROLL for (int i = 0; i < BLOCKS * kQuads; ++i) {
      const Quad quad = bit_cast<Quad>(__ldcg(parts + part * kPart + i * kWarpgroup));
      RC_UNROLL for (int j = 0; j < 4; ++j) sums[i / kQuads][i % kQuads * 4 + j] += quad.at[j];
    }
  }
  return true;
}

}  // namespace rc
