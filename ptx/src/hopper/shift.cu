// Shift convolution on Hopper. Every channel has its own offset, which the copy engine cannot apply, so a warpgroup
// brings the pixels with cp.async while the engine brings the weights. Both arrive as one row a channel, which wgmma
// reads transposed. Blocks persist, and each of two warpgroups multiplies 64 pixels by TILE_K output channels.
//
// The host defines INPUT (f16 or bf16), OUTPUT (the same, or f32), TILE_K, STAGES, and CLUSTER (2 if neighbouring
// blocks each fetch half of the weights for both).
#include "hopper/instructions/shared_memory.cuh"
#include "hopper/instructions/tma.cuh"
#include "hopper/instructions/wgmma_operands.cuh"
#include "portable/shifted_planes.h"

using namespace rc;

constexpr int kGroups = 2;
constexpr int kSide = 64, kRowBytes = kSide * sizeof(INPUT);
constexpr int kSquareBytes = kSide * kRowBytes;  // all is in swizzled squares
constexpr int kTilePixels = kGroups * kSide, kWeightSquares = TILE_K / kSide;
constexpr int kPixelBytes = kGroups * kSquareBytes, kWeightBytes = kWeightSquares * kSquareBytes;
constexpr int kStageBytes = kPixelBytes + kWeightBytes, kStagingSquares = 2;
constexpr int kSliceChannels = 16, kWarpPixels = 16;

using Sums = f32[TILE_K / 2];

struct Shared {
  u32 stages = shared_base(), staging = stages + STAGES * kStageBytes;
  Barrier full{staging + kGroups * kStagingSquares * kSquareBytes}, empty = full[STAGES];
};

struct Tile {
  u32 pixel, channel;
};

RC_DEVICE Tile tile_at(u32 item, const Product& product) {
  const u32 channel_tile = peel(item, product.column_tiles);
  return {(item * CLUSTER + blockIdx.x % CLUSTER) * kTilePixels, channel_tile * TILE_K};
}

// What the host has worked out for a channel. One list, padded to whole steps, serves pixels that are shifted, and a
// second those that are not.
struct alignas(16) Move {
  i64 bytes;  // from a pixel of the first channel
  u32 h, w;
};

RC_DEVICE void load_weights(u32 to, const TensorMap& w, Barrier full, u32 first_input, u32 first_output) {
  const int own = blockIdx.x % CLUSTER * (kSide / CLUSTER);
  full.arrive_expecting(kSquareBytes);
  if constexpr (CLUSTER == 1) load_box(to, w, full, first_output, first_input, 0);
  else load_box_to_pair(to + own * kRowBytes, w, full, first_output, first_input + own, 0);
}

RC_DEVICE void copy_or_zero(u32 to, const void* from, bool present) {
  asm volatile(
      "{.reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, absent;}" ::"r"(to),
      "l"(from), "r"(u32(present))
      : "memory");
}

// A thread keeps one chunk of pixels for the whole tile, and copies it from eight channels in each step. Its warp is
// alone on a scheduler, so every instruction's latency shows: Moves are read a step ahead, and warps share the weights.
RC_DEVICE void produce(const Shared& shared, const INPUT* x, const TensorMap& w, const Move* lists,
                       const Product& product, const Planes& planes, u32 items) {
  constexpr int kChunkPixels = kChunk / sizeof(INPUT), kChunks = kTilePixels / kChunkPixels;
  constexpr int kRowChunks = kRowBytes / kChunk;
  constexpr int kOwnChannels = kSide * kChunks / kWarpgroup;
  const u32 thread = threadIdx.x % kWarpgroup, chunk = thread % kChunks, own = thread / kChunks * kOwnChannels;
  const u32 offset = chunk / kRowChunks * kSquareBytes + own * kRowBytes + chunk % kRowChunks * kChunk;
  const u32 square = warp_index() % kGroupWarps, padded = (product.depth + kSide - 1) / kSide * kSide;
  Cursor cursor;
  for (u32 item = blockIdx.x / CLUSTER; item < items; item += gridDim.x / CLUSTER) {
    const Tile tile = tile_at(item, product);
    const ShiftRow row = shift_row(planes, lesser(tile.pixel + chunk * kChunkPixels, product.rows - kChunkPixels));
    const u8* const pixel = reinterpret_cast<const u8*>(x + row.index);
    const Move* const list = lists + (row.moves ? 0 : padded) + own;
    Move moves[kOwnChannels];
    RC_UNROLL for (int i = 0; i < kOwnChannels; ++i) moves[i] = list[i];
    RC_ROLLED for (u32 first = 0; first < padded; first += kSide, cursor.advance(STAGES)) {
      const u32 stage = shared.stages + cursor.slot * kStageBytes;
      const Barrier full = shared.full[cursor.slot];
      const Move* const next = list + lesser<u32>(first + kSide, padded - kSide);
      shared.empty[cursor.slot].wait(cursor.lap ^ 1);
      RC_UNROLL for (int i = 0; i < kOwnChannels; ++i) {
        const bool inside_h = row.h + moves[i].h < planes.height, inside_w = row.w + moves[i].w < planes.width.value;
        copy_or_zero(stage + (offset ^ i * kChunk) + i * kRowBytes, pixel + moves[i].bytes, inside_h && inside_w);
      }
      asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full.address) : "memory");
      RC_UNROLL for (int i = 0; i < kOwnChannels; ++i) moves[i] = next[i];
      if (lane_index() == 0 && square < kWeightSquares) {
        load_weights(stage + kPixelBytes + square * kSquareBytes, w, full, first, tile.channel + square * kSide);
      }
    }
  }
}

// Orders ordinary writes to shared memory, cp.async's among them, before reads by wgmma and the copy engine.
RC_DEVICE void fence_async_reads() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Describes squares that are read transposed: the distances are to the next square, and to the next eight rows.
RC_DEVICE u64 transposed(u32 address) {
  constexpr u64 kNextSquare = kSquareBytes / kChunk, kEightRows = 8 * kRowBytes / kChunk, kSwizzle128 = 1;
  return (address & 0x3ffff) / kChunk | kNextSquare << 16 | kEightRows << 32 | kSwizzle128 << 62;
}

#define RC_DEFINE_PRODUCTS(width, type, r0, r1, r2, ...)                                                 \
  RC_DEVICE void multiply(Sums& sums, u64 pixels, u64 weights, u32 add) {                                \
    asm volatile("{.reg .pred add; setp.ne.b32 add, " r2 ", 0; wgmma.mma_async.sync.aligned.m64n" #width \
                 "k16.f32." #type "." #type " {" RC_NAMES_##width "}, " r0 ", " r1 ", add, 1, 1, 1, 1;}" \
                 : RC_SUMS_##width("+f", sums)                                                           \
                 : "l"(pixels), "l"(weights), "r"(add));                                                 \
  }                                                                                                      \
  /* Keeps the compiler from reading sums before the wait that completes them. */                        \
  RC_DEVICE void pin(Sums& sums) { asm volatile("" : RC_SUMS_##width("+f", sums)::"memory"); }
#define RC_APPLY(macro, ...) macro(__VA_ARGS__)
#define RC_WITH_OPERANDS(width, type) RC_APPLY(RC_DEFINE_PRODUCTS, width, type, RC_REST_##width)
#define RC_FOR_TILE(width, type) RC_WITH_OPERANDS(width, type)
RC_FOR_TILE(TILE_K, INPUT)

RC_DEVICE void release(Barrier empty) {
  if constexpr (CLUSTER == 1) empty.arrive_once_a_warp();
  else if (lane_index() < CLUSTER) empty.arrive_in_block(lane_index());
}

RC_DEVICE void sum_channels(Sums& sums, const Shared& shared, Cursor& cursor, u32 channels, int group) {
  u32 previous = 0;
  RC_ROLLED for (u32 first = 0; first < channels; first += kSide, cursor.advance(STAGES)) {
    const u32 stage = shared.stages + cursor.slot * kStageBytes;
    const u64 pixels = transposed(stage + group * kSquareBytes), weights = transposed(stage + kPixelBytes);
    shared.full[cursor.slot].wait(cursor.lap);
    fence_async_reads();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    RC_UNROLL for (int slice = 0; slice < kSide; slice += kSliceChannels) {
      multiply(sums, pixels + slice * kRowBytes / kChunk, weights + slice * kRowBytes / kChunk, first | slice);
    }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
    if (first) release(shared.empty[previous]);
    previous = cursor.slot;
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  release(shared.empty[previous]);
  pin(sums);
}

// 16-bit outputs: each square is transposed into one of two buffers, which the copy engine stores and clips.
RC_DEVICE void store_squares(const Sums& sums, const TensorMap& y, u32 buffers, u32& turn, const Tile& corner,
                             int group) {
  const u32 thread = threadIdx.x % kWarpgroup, lane = lane_index();
  const u32 offset =
      swizzled<kRowBytes>((lane / 16 * 8 + lane % 8) * kRowBytes + (thread / kWarp * kWarpPixels + (lane & 8)) * 2);
  RC_UNROLL for (int square = 0; square < kWeightSquares; ++square, turn ^= kSquareBytes) {
    if (thread == 0) asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kStagingSquares - 1) : "memory");
    sync_warpgroup(group);
    RC_UNROLL for (int channel = 0; channel < kSide; channel += kSliceChannels) {
      const f32* own = sums + (square * kSide + channel) / 2;
      u32 matrices[4];
      RC_UNROLL for (int i = 0; i < 4; ++i) matrices[i] = pack_pair<INPUT>(own[2 * i], own[2 * i + 1]);
      store_matrices_transposed(buffers + turn + offset + channel * kRowBytes, matrices);
    }
    fence_async_reads();
    sync_warpgroup(group);
    if (thread == 0) {
      asm volatile(
          "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1]; "
          "cp.async.bulk.commit_group;" ::"l"(&y),
          "r"(buffers + turn), "r"(corner.pixel), "r"(corner.channel + square * kSide), "r"(0)
          : "memory");
    }
  }
}

// fp32 outputs: eight lanes hold neighbouring pixels, which fill a sector.
RC_DEVICE void store_floats(const Sums& sums, f32* y, const Product& product, const Tile& corner) {
  const u32 pixel = corner.pixel + threadIdx.x % kWarpgroup / kWarp * kWarpPixels + lane_index() / 4;
  y += u64(corner.channel + lane_index() % 4 * 2) * product.rows + pixel;
  const bool lower = pixel < product.rows, upper = pixel + 8 < product.rows;
  RC_UNROLL for (int channel = 0; channel < TILE_K; channel += 8, y += 8ull * product.rows) {
    if (corner.channel + channel >= product.columns) return;
    const f32* own = sums + channel / 2;
    if (lower) y[0] = own[0], y[product.rows] = own[1];
    if (upper) y[8] = own[2], y[product.rows + 8] = own[3];
  }
}

RC_DEVICE void consume(const Shared& shared, const TensorMap& y_map, void* y, const Product& product, u32 items,
                       int group) {
  Sums sums = {};  // if they start undefined, ptxas 12.4 serialises the wgmmas
  Cursor cursor;
  u32 turn = 0;
  for (u32 item = blockIdx.x / CLUSTER; item < items; item += gridDim.x / CLUSTER) {
    sum_channels(sums, shared, cursor, product.depth, group);
    Tile corner = tile_at(item, product);
    corner.pixel += group * kSide;
    if constexpr (same<OUTPUT, f32>) store_floats(sums, static_cast<f32*>(y), product, corner);
    else store_squares(sums, y_map, shared.staging + group * kStagingSquares * kSquareBytes, turn, corner, group);
  }
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

RC_KERNEL((kGroups + 1) * kWarpgroup, 1)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
    hopper_shift(const __grid_constant__ TensorMap w, const __grid_constant__ TensorMap y_map, const INPUT* x, void* y,
                 const Move* moves, const __grid_constant__ Product product, const __grid_constant__ Planes planes,
                 u32 items) {
  const Shared shared;
  const int group = warp_index() / kGroupWarps;
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(kWarpgroup + kWeightSquares);
    shared.empty[threadIdx.x].init(kGroups * kGroupWarps * CLUSTER);
    publish_barriers();
  }
  if (threadIdx.x == kGroups * kWarpgroup) prefetch_map(w), prefetch_map(y_map);
  if constexpr (CLUSTER > 1) sync_cluster();
  else __syncthreads();
  await_earlier_kernels();

  if (group == kGroups) {
    give_up_registers<88>();
    produce(shared, x, w, moves, product, planes, items);
  } else {
    claim_registers<208>();
    consume(shared, y_map, y, product, items, group);
  }
  if constexpr (CLUSTER > 1) sync_cluster();  // A block's barriers must outlive its neighbour's last arrival.
}
