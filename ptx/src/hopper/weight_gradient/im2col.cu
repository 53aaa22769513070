// The weight gradient as a product over pixels. TMA gathers each filter tap's pixels of x, beside the same pixels of y,
// and wgmma reads both transposed. A tile is GROUPS * BLOCKS * 64 (tap, channel) pairs by TILE_K filters.
//
// The host defines PIXELS (in a step), ROW (the bytes of x's channels in one TMA box) and SHARED_BYTES. With PLANAR it
// takes a pointwise convolution's channels-first operands as they lie, which wgmma need not transpose. WIDE is for
// tf32 and fp32: see wide_products.cuh.
#if !PLANAR && !WIDE
#define TRANSPOSE_A 1
#define TRANSPOSE_B 1
#endif
#include "hopper/instructions/tma.cuh"
#include "hopper/pipeline.cuh"
#include "hopper/weight_gradient/items.cuh"
#include "hopper/weight_gradient/wide_products.cuh"
#include "hopper/window.cuh"

using namespace rc;

constexpr int kTileRows = GROUPS * BLOCKS * kBlockPixels, kBoxChannels = ROW / sizeof(Input);
constexpr int kXBytes = kTileRows * PIXELS * sizeof(Input), kYBytes = (1 + kSplit) * TILE_K * PIXELS * sizeof(Input);
constexpr int kStageBytes = kXBytes + kYBytes, kTileChunks = kTileRows / kBoxChannels;
// Channels-last, a box has all of a step's pixels and a few channels. Channels-first, a step has several runs of
// pixels.
constexpr int kRunBytes = 128, kRunPixels = PLANAR ? kRunBytes / sizeof(Input) : PIXELS, kRuns = PIXELS / kRunPixels;
constexpr int kYRow = lesser<int>(TILE_K & -TILE_K, 64) * sizeof(Input);
constexpr int kBoxFilters = PLANAR || WIDE ? TILE_K : kYRow / sizeof(Input),
              kYBoxes = (1 + kSplit) * TILE_K / kBoxFilters;
constexpr int kXBoxBytes = kRunPixels * ROW, kYBoxBytes = kRunPixels * kBoxFilters * sizeof(Input);
constexpr int kProducerRegisters = 40, kConsumerRegisters = GROUPS == 3 ? 152 : 232;

struct Shared {
  static constexpr int kBytes = STAGES * kStageBytes + Pipeline::kBytes;
  u32 stages = shared_base();
  Pipeline pipeline{stages + STAGES * kStageBytes};
};

static_assert(Shared::kBytes <= SHARED_BYTES, "the host gives too little shared memory");
static_assert(PIXELS % kRunPixels == 0 && PIXELS % 32 == 0 && PIXELS <= 256,
              "boxes are whole periods of their swizzle");
static_assert(kRuns * (kTileChunks + kYBoxes) <= kWarpgroup, "a producing thread has at most one box");
static_assert(WIDE == kWide && (!WIDE || (ROW == 128 && PIXELS == 32 && BLOCKS == 1 && !PLANAR)),
              "the wide products' tile");
static_assert(CLUSTER == 1, "no operand is multicast");
static_assert(kProducerRegisters + GROUPS * kConsumerRegisters <= 512, "setmaxnreg shares out one register file");

// The part of each stage that one producing thread fetches.
struct Box {
  u32 bytes, place, channel, run;  // no bytes if the tile ends before it
  bool of_y;
  u16 offset[3];

  RC_DEVICE Box(u32 index, const Item& item, const Im2colGradientShape& shape, const SumTarget& target) {
    run = index / (kYBoxes + kTileChunks), index %= kYBoxes + kTileChunks;
    of_y = index < kYBoxes;
    if (of_y) {
      bytes = kYBoxBytes, place = kXBytes + run * (kYBytes / kRuns) + index * kYBoxBytes;
      channel = item.group * target.filters + item.filter +
                index * (WIDE ? shape.division.groups.value * target.filters : kBoxFilters);
    } else {
      index -= kYBoxes;
      u32 chunk = item.row_tile * kTileChunks + index;
      bytes = chunk < shape.chunks ? kXBoxBytes : 0, place = run * (kXBytes / kRuns) + index * kXBoxBytes;
      channel = item.group * target.channels + peel(chunk, shape.tap_chunks) * kBoxChannels;
      RC_UNROLL for (int i = 0; i < 3; ++i) offset[i] = peel(chunk, shape.axis[i].taps) * shape.axis[i].dilation.value;
    }
    if (run >= kRuns) bytes = 0;
  }

  RC_DEVICE void load(u32 stage, Mbarrier full, u32 step, const TensorMap& x, const TensorMap& y,
                      const Im2colGradientShape& shape) const {
    if constexpr (PLANAR) {
      const int pixel = peel(step, shape.image_steps) * PIXELS + run * kRunPixels, image = step;
      tma_load(stage + place, of_y ? y : x, full, pixel, channel, image);
    } else if (of_y) {
      tma_load(stage + place, y, full, WIDE ? step * PIXELS : channel, WIDE ? channel : step * PIXELS, 0);
    } else if (shape.rank == 0) {
      tma_load(stage + place, x, full, channel, step * PIXELS, 0);
    } else {
      const Window window = window_of(step * PIXELS, shape.axis);
      tma_load_im2col(stage + place, x, full, shape.rank, channel, window.corner, window.image, offset);
    }
  }
};

// A warp issues its lanes' loads one by one, so the boxes are dealt out to all four.
RC_DEVICE void produce(const Shared& shared, const TensorMap& x, const TensorMap& y, const Im2colGradientShape& shape,
                       const SumTarget& target) {
  const u32 own = lane_index() * kGroupWarps + warp_index() % kGroupWarps;
  Cursor cursor;
  for (int index = blockIdx.x; index < shape.division.items; index += gridDim.x) {
    const Item item(index, shape.division);
    const Box box(own, item, shape, target);
    const u32 warp_bytes = __reduce_add_sync(~0u, box.bytes);
    RC_ROLLED for (int step = item.first_step; step < item.first_step + item.steps; ++step, cursor.advance(STAGES)) {
      const Mbarrier full = shared.pipeline.full[cursor.slot];
      shared.pipeline.empty[cursor.slot].wait(cursor.parity ^ 1);
      if (lane_index() == 0) full.arrive_expect_tx(warp_bytes);
      __syncwarp();
      if (box.bytes) box.load(shared.stages + cursor.slot * kStageBytes, full, step, x, y, shape);
      __syncwarp();
    }
  }
}

// One slice of an operand that has `Channels` in all, from channel `first` on, with `Row` bytes of them in a box.
template <int Channels, int Row> RC_DEVICE u64 slice_descriptor(u32 operand, int first, int slice) {
  const int pixel = slice * kSlicePixels;
  if constexpr (PLANAR) {
    const int offset = (pixel / kRunPixels * Channels + first) * kRunBytes + pixel % kRunPixels * sizeof(Input);
    return matrix_descriptor<kRunBytes>(operand) + offset / kChunk;
  } else {
    const int offset = first * PIXELS * sizeof(Input) + pixel * Row;
    return matrix_descriptor<Row>(operand, 8 * Row, PIXELS * Row) + offset / kChunk;
  }
}

RC_DEVICE void sum_steps(Sums (&sums)[BLOCKS], const Shared& shared, Cursor& cursor, int steps, int first_row) {
#if WIDE
  sum_wide_steps<kStageBytes>(sums[0], shared.pipeline, cursor, steps,
                              shared.stages + first_row * PIXELS * sizeof(Input), shared.stages + kXBytes);
#else
  clear(sums);  // It ends the life of the last item's, which ptxas would copy between wgmmas.
  const auto issue = [&](u32 slot, int step) {
    const u32 stage = shared.stages + slot * kStageBytes;
    wgmma_fence();
    RC_UNROLL for (int slice = 0; slice < PIXELS / kSlicePixels; ++slice) {
      RC_UNROLL for (int block = 0; block < BLOCKS; ++block) {
        wgmma(sums[block], slice_descriptor<kTileRows, ROW>(stage, first_row + block * kBlockPixels, slice),
              slice_descriptor<TILE_K, kYRow>(stage + kXBytes, 0, slice), step | slice);
      }
    }
  };
  shared.pipeline.multiply(cursor, steps, issue, [] {});
#endif
}

RC_DEVICE void consume(const Shared& shared, const Im2colGradientShape& shape, const SumTarget& target, int group) {
  const int first_row = group * BLOCKS * kBlockPixels;
  Sums sums[BLOCKS] = {};  // ptxas 12 serialises wgmma over sums that start undefined.
  Cursor cursor;
  for (int index = blockIdx.x; index < shape.division.items; index += gridDim.x) {
    // Multiply. Rows past the last tap read stale bytes, and are dropped.
    const Item item(index, shape.division);
    sum_steps(sums, shared, cursor, item.steps, first_row);
    pin(sums);

    // Store.
    RowOffsets rows;
    RC_UNROLL for (int block = 0; block < BLOCKS; ++block) {
      RC_UNROLL for (int half = 0; half < 2; ++half) {
        const u32 in_block = threadIdx.x % kWarpgroup / kWarp * kWarpPixels + half * 8 + lane_index() / 4;
        const u32 row = item.row_tile * kTileRows + first_row + block * kBlockPixels + in_block;
        u32 tap = row / kBoxChannels;
        const u32 channel = peel(tap, shape.tap_chunks) * kBoxChannels + row % kBoxChannels;
        rows[block][half] = row_offset(target, tap, channel, row / kBoxChannels < shape.chunks);
      }
    }
    if (kWide || target.is_fp32) store_floats(sums, target, item, rows, false);
    else store_halves(sums, target, item, rows);
  }
}

RC_KERNEL((GROUPS + 1) * kWarpgroup, 1)
hopper_weights_im2col(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap y,
                      const __grid_constant__ Im2colGradientShape shape, const __grid_constant__ SumTarget target) {
  // Set up, while the kernel before this one may still run.
  const Shared shared;
  const int group = warp_index() / kGroupWarps;
  if (threadIdx.x == GROUPS * kWarpgroup) prefetch_tensormap(x), prefetch_tensormap(y);
  shared.pipeline.init(kGroupWarps, GROUPS * kGroupWarps);
  griddepcontrol_wait();

  if (group == GROUPS) {  // Producers: a thread for each TMA box.
    if constexpr (GROUPS > 1) setmaxnreg_dec<kProducerRegisters>();
    produce(shared, x, y, shape, target);
  } else {  // Consumers: wgmma, then the stores.
    if constexpr (GROUPS > 1) setmaxnreg_inc<kConsumerRegisters>();
    consume(shared, shape, target, group);
  }
}
