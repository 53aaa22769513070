// Adding up a tile whose reduction was split between blocks.
#pragma once
#include "hopper/instructions/sync.cuh"
#include "hopper/step.cuh"

namespace rc {

using Quad = Pack<Sum<Input>, 4>;
constexpr int kQuads = kSums / 4, kPart = BLOCKS * kQuads * kWarpgroup;

RC_DEVICE uint4 quad_of(const Sums (&sums)[BLOCKS], int i) {
  const Sum<Input>* own = sums[i / kQuads] + i % kQuads * 4;
  return bit_cast<uint4>(Quad{own[0], own[1], own[2], own[3]});
}

RC_DEVICE void add_quad(Sums (&sums)[BLOCKS], int i, uint4 bits) {
  const Quad quad = bit_cast<Quad>(bits);
  RC_UNROLL for (int j = 0; j < 4; ++j) sums[i / kQuads][i % kQuads * 4 + j] += quad.at[j];
}

// Leaves this warpgroup's sums in global memory. The last of `splits` to arrive gets true, and the total in `sums`.
// It adds the parts in their own order, whoever came first, so every run gives the same bits. A warp that
// `has_pixels` in the output moves its sums, and the others only count.
RC_DEVICE bool combine_splits(Sums (&sums)[BLOCKS], void* partials, u32* arrivals, u32 tile, u32 split, u32 splits,
                              int group, bool has_pixels) {
  constexpr int kPartsAtOnce = greater(lesser(128 / (BLOCKS * kSums), 4), 1);  // as many as the registers hold
  const int thread = threadIdx.x % kWarpgroup;
  uint4* parts = static_cast<uint4*>(partials) + u64(tile) * splits * kPart + thread;
  RC_UNROLL for (int i = 0; i < BLOCKS * kQuads; ++i) {
    if (has_pixels) __stcg(parts + split * kPart + i * kWarpgroup, quad_of(sums, i));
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
  RC_ROLLED for (u32 first = 0; first < splits; first += kPartsAtOnce) {
    uint4 loaded[kPartsAtOnce][BLOCKS * kQuads];
    RC_UNROLL for (int part = 0; part < kPartsAtOnce; ++part) {
      const bool wanted = has_pixels && first + part < splits;
      RC_UNROLL for (int i = 0; i < BLOCKS * kQuads; ++i) {
        loaded[part][i] = wanted ? __ldcg(parts + (first + part) * kPart + i * kWarpgroup) : uint4{};
      }
    }
    RC_UNROLL for (int part = 0; part < kPartsAtOnce; ++part) {
      RC_UNROLL for (int i = 0; i < BLOCKS * kQuads; ++i) add_quad(sums, i, loaded[part][i]);
    }
  }
  return true;
}

}  // namespace rc
