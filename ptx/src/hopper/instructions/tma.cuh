// Loads by the tensor memory accelerator (TMA). Coordinates run fastest first; what lies outside the tensor arrives as
// zeros.
#pragma once
#include "hopper/instructions/mbarrier.cuh"

struct alignas(64) CUtensorMap_st {
  unsigned long long opaque[16];
};

namespace rc {

using TensorMap = CUtensorMap_st;

RC_DEVICE void prefetch_tensormap(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

#define RC_TMA_LOAD(rank, mode) \
  "cp.async.bulk.tensor." rank ".shared::cluster.global" mode ".mbarrier::complete_tx::bytes"

RC_DEVICE void tma_load(u32 to, const TensorMap& map, Mbarrier done, int first, int second, int third) {
  asm volatile(RC_TMA_LOAD("3d", "") " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(to), "l"(&map), "r"(done.address),
               "r"(first), "r"(second), "r"(third)
               : "memory");
}

RC_DEVICE void tma_load(u32 to, const TensorMap& map, Mbarrier done, int first, int second, int third, int fourth) {
  asm volatile(RC_TMA_LOAD("4d", "") " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to), "l"(&map), "r"(done.address),
               "r"(first), "r"(second), "r"(third), "r"(fourth)
               : "memory");
}

RC_DEVICE void tma_load(u32 to, const TensorMap& map, Mbarrier done, int channel, const int (&corner)[3], int image) {
  asm volatile(RC_TMA_LOAD("5d", "") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to), "l"(&map), "r"(done.address),
               "r"(channel), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(image)
               : "memory");
}

constexpr u16 kBothBlocks = 0b11;

// The box lands at the same address in both blocks of a cluster, and counts on the mbarrier of each.
RC_DEVICE void tma_load_multicast(u32 to, const TensorMap& map, Mbarrier done, int first, int second, int third) {
  asm volatile(RC_TMA_LOAD("3d", "") ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(to), "l"(&map),
               "r"(done.address), "r"(first), "r"(second), "r"(third), "h"(kBothBlocks)
               : "memory");
}

// What one filter tap, `offset` from the corner of each window, reads for the windows from `corner` on.
RC_DEVICE void tma_load_im2col(u32 to, const TensorMap& map, Mbarrier done, int rank, int channel,
                               const int (&corner)[3], int image, const u16 (&offset)[3]) {
  if (rank == 2) {
    asm volatile(RC_TMA_LOAD("4d", ".im2col") " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(to), "l"(&map),
                 "r"(done.address), "r"(channel), "r"(corner[0]), "r"(corner[1]), "r"(image), "h"(offset[0]),
                 "h"(offset[1])
                 : "memory");
  } else if (rank == 1) {
    asm volatile(RC_TMA_LOAD("3d", ".im2col") " [%0], [%1, {%3, %4, %5}], [%2], {%6};" ::"r"(to), "l"(&map),
                 "r"(done.address), "r"(channel), "r"(corner[0]), "r"(image), "h"(offset[0])
                 : "memory");
  } else {
    asm volatile(RC_TMA_LOAD("5d", ".im2col") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};" ::"r"(to),
                 "l"(&map), "r"(done.address), "r"(channel), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(image),
                 "h"(offset[0]), "h"(offset[1]), "h"(offset[2])
                 : "memory");
  }
}

}  // namespace rc
