// Shift convolution on Hopper. Every channel has its own offset, which TMA cannot apply, so a warpgroup brings the
// pixels with cp.async while TMA brings the weights. Both arrive as one row a channel, which wgmma reads transposed.
// Blocks persist, and each of two warpgroups multiplies 64 pixels by TILE_K output channels.
//
// The host defines OUTPUT (the input's type, or f32) and SHARED_BYTES, which it launches with. In a CLUSTER, each block
// fetches half of the weights.
#define TRANSPOSE_A 1
#define TRANSPOSE_B 1
#include "hopper/instructions/tma.cuh"
#include "hopper/pipeline.cuh"
#include "portable/shifted_planes.h"

using namespace rc;

constexpr int kGroups = 2;
constexpr int kSide = 64, kRowBytes = kSide * sizeof(Input);
constexpr int kSquareBytes = kSide * kRowBytes;  // all is in swizzled squares
constexpr int kTilePixels = kGroups * kSide, kWeightSquares = TILE_K / kSide;
constexpr int kPixelBytes = kGroups * kSquareBytes, kWeightBytes = kWeightSquares * kSquareBytes;
constexpr int kStageBytes = kPixelBytes + kWeightBytes, kStagingSquares = 2;
constexpr int kSliceChannels = kSliceBytes / sizeof(Input), kStagingBytes = kStagingSquares * kSquareBytes;
constexpr int kProducerRegisters = 88, kConsumerRegisters = 208;

struct Shared {
  static constexpr int kBytes = STAGES * kStageBytes + kGroups * kStagingBytes + Pipeline::kBytes;
  u32 stages = shared_base(), staging = stages + STAGES * kStageBytes;
  Pipeline pipeline{staging + kGroups * kStagingBytes};
};

static_assert(Shared::kBytes <= SHARED_BYTES, "the host gives too little shared memory");
static_assert(TILE_K % kSide == 0 && kWeightSquares <= kGroupWarps, "each producing warp fetches at most one square");
static_assert(same<OUTPUT, Input> || same<OUTPUT, f32>, "the output has the input's type, or is fp32");
static_assert(kProducerRegisters + kGroups * kConsumerRegisters <= 512, "setmaxnreg shares out one register file");

struct Tile {
  u32 pixel, channel;
};

RC_DEVICE Tile tile_at(u32 item, const Product& product) {
  const u32 channel_tile = peel(item, product.column_tiles);
  return {(item * CLUSTER + cluster_rank()) * kTilePixels, channel_tile * TILE_K};
}

// What the host has worked out for a channel. One list, padded to whole steps, serves pixels that are shifted, and a
// second those that are not.
struct alignas(16) Move {
  i64 bytes;  // from a pixel of the first channel
  u32 h, w;
};

RC_DEVICE void load_weights(u32 to, const TensorMap& w, Mbarrier full, u32 first_input, u32 first_output) {
  const int own = cluster_rank() * (kSide / CLUSTER);
  full.arrive_expect_tx(kSquareBytes);
  if constexpr (CLUSTER == 1) tma_load(to, w, full, first_output, first_input, 0);
  else tma_load_multicast(to + own * kRowBytes, w, full, first_output, first_input + own, 0);
}

RC_DEVICE void copy_or_zero(u32 to, const void* from, bool present) {
  asm volatile(
      "{.reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, absent;}" ::"r"(to),
      "l"(from), "r"(u32(present))
      : "memory");
}

// A thread keeps one chunk of pixels for the whole tile, and copies it from eight channels in each step. Its warp is
// alone on a scheduler, so every instruction's latency shows: Moves are read a step ahead, and warps share the weights.
RC_DEVICE void produce(const Shared& shared, const Input* x, const TensorMap& w, const Move* lists,
                       const Product& product, const Planes& planes, u32 items) {
  constexpr int kChunkPixels = kChunk / sizeof(Input), kChunks = kTilePixels / kChunkPixels;
  constexpr int kRowChunks = kRowBytes / kChunk;
  constexpr int kOwnChannels = kSide * kChunks / kWarpgroup;
  const u32 thread = threadIdx.x % kWarpgroup, chunk = thread % kChunks, own = thread / kChunks * kOwnChannels;
  const u32 offset = chunk / kRowChunks * kSquareBytes + own * kRowBytes + chunk % kRowChunks * kChunk;
  const u32 square = warp_index() % kGroupWarps, padded = (product.depth + kSide - 1) / kSide * kSide;
  Cursor cursor;
  for (u32 item = cluster_index(); item < items; item += cluster_count()) {
    const Tile tile = tile_at(item, product);
    const ShiftRow row = shift_row(planes, lesser(tile.pixel + chunk * kChunkPixels, product.rows - kChunkPixels));
    const u8* const pixel = reinterpret_cast<const u8*>(x + row.index);
    const Move* const list = lists + (row.moves ? 0 : padded) + own;
    Move moves[kOwnChannels];
    RC_UNROLL for (int i = 0; i < kOwnChannels; ++i) moves[i] = list[i];
    RC_ROLLED for (u32 first = 0; first < padded; first += kSide, cursor.advance(STAGES)) {
      const u32 stage = shared.stages + cursor.slot * kStageBytes;
      const Mbarrier full = shared.pipeline.full[cursor.slot];
      const Move* const next = list + lesser<u32>(first + kSide, padded - kSide);
      shared.pipeline.empty[cursor.slot].wait(cursor.parity ^ 1);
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

RC_DEVICE void sum_channels(Sums& sums, const Shared& shared, Cursor& cursor, u32 channels, int group) {
  const auto issue = [&](u32 slot, int step) {
    const u32 stage = shared.stages + slot * kStageBytes;
    const u64 pixels = matrix_descriptor<kRowBytes>(stage + group * kSquareBytes);
    const u64 weights = matrix_descriptor<kRowBytes>(stage + kPixelBytes, 8 * kRowBytes, kSquareBytes);
    fence_proxy_async();  // for what cp.async wrote
    wgmma_fence();
    RC_UNROLL for (int slice = 0; slice < kSide; slice += kSliceChannels) {
      wgmma(sums, pixels + slice * kRowBytes / kChunk, weights + slice * kRowBytes / kChunk, step | slice);
    }
  };
  shared.pipeline.multiply(cursor, (channels + kSide - 1) / kSide, issue, [] {});
  pin(sums);
}

// 16-bit outputs: each square is transposed into one of two buffers, which TMA stores and clips.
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
      RC_UNROLL for (int i = 0; i < 4; ++i) matrices[i] = pack_pair<Input>(own[2 * i], own[2 * i + 1]);
      stmatrix_trans(buffers + turn + offset + channel * kRowBytes, matrices);
    }
    fence_proxy_async();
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
  for (u32 item = cluster_index(); item < items; item += cluster_count()) {
    sum_channels(sums, shared, cursor, product.depth, group);
    Tile corner = tile_at(item, product);
    corner.pixel += group * kSide;
    if constexpr (same<OUTPUT, f32>) store_floats(sums, static_cast<f32*>(y), product, corner);
    else store_squares(sums, y_map, shared.staging + group * kStagingBytes, turn, corner, group);
  }
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

RC_KERNEL((kGroups + 1) * kWarpgroup, 1)
RC_CLUSTER hopper_shift(const __grid_constant__ TensorMap w, const __grid_constant__ TensorMap y_map, const Input* x,
                        void* y, const Move* moves, const __grid_constant__ Product product,
                        const __grid_constant__ Planes planes, u32 items) {
  // Set up, while the kernel before this one may still run.
  const Shared shared;
  const int group = warp_index() / kGroupWarps;
  if (threadIdx.x == kGroups * kWarpgroup) prefetch_tensormap(w), prefetch_tensormap(y_map);
  shared.pipeline.init(kWarpgroup + kWeightSquares, kGroups * kGroupWarps);
  griddepcontrol_wait();

  if (group == kGroups) {  // Producers: cp.async for the pixels, TMA for the weights.
    setmaxnreg_dec<kProducerRegisters>();
    produce(shared, x, w, moves, product, planes, items);
  } else {  // Consumers: wgmma, then the stores.
    setmaxnreg_inc<kConsumerRegisters>();
    consume(shared, y_map, y, product, items, group);
  }
  Pipeline::end();
}
