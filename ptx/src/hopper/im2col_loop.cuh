// What the kernels that gather with TMA's im2col mode share. One thread loads a tile's pixels and weights for each
// step, and two warpgroups multiply them with wgmma. Blocks persist over many tiles.
//
// The host defines PINGPONG (each warpgroup has its own tile, and stores it while the other multiplies; else they share
// one), SPLIT_SUMS, PIXEL_MAJOR, and SHARED_BYTES, which it launches with. In a CLUSTER, blocks share their weights.
#pragma once
#define TRANSPOSE_A PIXEL_MAJOR
#include "hopper/epilogue/writer.cuh"
#include "hopper/pipeline.cuh"
#include "hopper/weights.cuh"
#include "hopper/window.cuh"

namespace rc {

constexpr int kGroups = 2, kGroupsOnATile = PINGPONG ? 1 : kGroups;
constexpr int kGroupPixels = BLOCKS * kBlockPixels, kTilePixels = kGroupsOnATile * kGroupPixels;
constexpr int kPixelBytes = kTilePixels * ROW, kStepBytes = kPixelBytes + kWeightStepBytes;
constexpr int kStageBytes = (kStepBytes + 1023) / 1024 * 1024;
constexpr int kPixelRow = PIXEL_MAJOR ? kBlockPixels * sizeof(Input) : ROW;
constexpr int kPixelSliceChunks = PIXEL_MAJOR ? kBlockPixels * kSliceChunks : kSliceChunks;

constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;

struct Shared {
  static constexpr int kBytes = STAGES * kStageBytes + kGroups * (kStagingBytes + kMbarrierBytes) + Pipeline::kBytes;
  u32 stages = shared_base(), staging = stages + STAGES * kStageBytes;
  Pipeline pipeline{staging + kGroups * kStagingBytes};
  Mbarrier turn = pipeline.empty[STAGES];
};

static_assert(Shared::kBytes <= SHARED_BYTES, "the host gives too little shared memory");
static_assert(kTilePixels <= 256, "one TMA box holds a tile's pixels");
static_assert(TILE_K / CLUSTER % 8 == 0, "a block's share of the weights is whole periods of the swizzle");
static_assert(!(SPLIT_SUMS && CLUSTER > 1), "split sums are counted for single blocks");
static_assert(!(SPLIT_SUMS && PINGPONG), "split sums are for problems with too few tiles to take turns");
static_assert(kProducerRegisters + kGroups * kConsumerRegisters <= 512, "setmaxnreg shares out one register file");

// A tile's output channels, and where its input lies.
struct TileChannels {
  int first, end, group_first, group_channel, x_channel, x_image;

  RC_DEVICE TileChannels(u32 channel_tile, const Groups& groups) {
    const int own = peel(channel_tile, groups.tiles), group = channel_tile;
    group_first = group * groups.filters, group_channel = group * groups.channels;
    first = group_first + own * TILE_K, end = group_first + groups.filters;
    x_channel = groups.apart ? 0 : group_channel, x_image = groups.apart ? group : 0;
  }

  RC_DEVICE WeightPlace weights(int transposed, int taps, const Output& output) const {
    return {transposed, 0, 0, taps, first, output.channels, group_channel, group_first};
  }
};

// The thread that fills the stages.
struct Producer {
  const Shared& shared;
  const TensorMap& w;
  Cursor cursor;
  bool has_weights = false;  // resident ones, from its first tile

  // Waits for an empty stage, and fills it. `load_pixels(stage, full)` issues the loads of the input.
  template <class LoadPixels> RC_DEVICE void fill(WeightPlace weights, LoadPixels load_pixels) {
    const u32 stage = shared.stages + cursor.slot * kStageBytes;
    const Mbarrier full = shared.pipeline.full[cursor.slot];
    shared.pipeline.empty[cursor.slot].wait(cursor.parity ^ 1);
    full.arrive_expect_tx(has_weights ? kPixelBytes : kStepBytes);
    load_pixels(stage, full);
    if (!has_weights) load_step_weights(stage + kPixelBytes, w, full, weights);
    cursor.advance(STAGES);
  }
};

// A tile's steps, from the cursor's stage on, for the warpgroup whose pixels start at `first_pixel`.
struct Steps {
  const Shared& shared;
  int count, first_pixel;
  bool resident;

  RC_DEVICE u32 pixels(u32 slot) const { return shared.stages + slot * kStageBytes + first_pixel * ROW; }
  RC_DEVICE u32 weights(u32 slot, u32 step) const {
    return shared.stages + (resident ? step : slot) * kStageBytes + kPixelBytes;
  }
};

// `issued` runs once the last products are under way.
template <bool MayBeEmpty, class Way, class Issued>
RC_DEVICE void sum_steps(Sums (&sums)[BLOCKS], const Steps& steps, Cursor& cursor, Issued issued) {
  const Pipeline& pipeline = steps.shared.pipeline;
  if constexpr (kSplit) {
    const u32 row =
        swizzled<ROW>((threadIdx.x % kWarpgroup / kWarp * kWarpPixels + fragment_pixel()) * ROW + fragment_byte());
    clear(sums);
    RC_ROLLED for (int step = 0; step < steps.count; ++step, cursor.advance(STAGES)) {
      pipeline.full[cursor.slot].wait(cursor.parity);
      RC_UNROLL for (int block = 0; block < BLOCKS; ++block) {
        add_split_products(sums[block], steps.pixels(cursor.slot) + row + block * kBlockPixels * ROW,
                           steps.weights(cursor.slot, step));
      }
      pipeline.release(cursor.slot);
    }
    issued();
  } else {
    // It also ends the life of a split sum's last total, which ptxas would copy between wgmmas.
    if constexpr (SPLIT_SUMS || MayBeEmpty) clear(sums);
    const auto issue = [&](u32 slot, int step) {
      const u64 pixels = matrix_descriptor<kPixelRow>(steps.pixels(slot));
      const u64 weights = Way::descriptor(steps.weights(slot, step));
      wgmma_fence();
      RC_UNROLL for (int slice = 0; slice < kSlices; ++slice) {
        RC_UNROLL for (int block = 0; block < BLOCKS; ++block) {
          wgmma<Way::kTransposed>(sums[block], pixels + block * kBlockPixels * ROW / kChunk + slice * kPixelSliceChunks,
                                  weights + slice * Way::kSliceStep, step | slice);
        }
      }
    };
    pipeline.multiply<MayBeEmpty>(cursor, steps.count, issue, issued);
    pin(sums);
  }
}

template <class Item, class Shape>
RC_DEVICE void consume(const Shared& shared, const Shape& shape, const Output& output, int group) {
  const int place = PINGPONG ? 0 : group;
  Writer writer(output, shared.staging, group);
  Sums sums[Item::kParts][BLOCKS] = {};  // ptxas 12 serialises wgmma over sums that start undefined.
  u32 steps_before = 0, count = 0;
  for (int index = cluster_index(); index < Item::end(shape); index += cluster_count(), ++count) {
    const Item item(index, shape, output);
    Cursor cursor{steps_before % STAGES, steps_before / STAGES % 2};
    RC_UNROLL for (int steps : item.steps) steps_before += steps;
    steps_before %= 2 * STAGES;
    if (PINGPONG && count % kGroups != group) continue;

    // Multiply, once the other warpgroup has issued its last wgmmas.
    const auto locate = [&](int pixel, int part = 0) {
      return item.locate(place * kGroupPixels + pixel, part, shape, output);
    };
    const TileChannels channels(item.channel_tile, shape.groups);
    writer.prepare(channels.first, channels.end);
    writer.prefetch_residual(channels.first, locate);
    if constexpr (PINGPONG) shared.turn[group].wait(count / kGroups % 2 ^ group ^ 1);
    RC_UNROLL for (int part = 0; part < Item::kParts; ++part) {
      const Steps steps{shared, item.steps[part], place * kGroupPixels, Item::is_resident(shape)};
      const auto issued = [&] {
        if (PINGPONG && part == Item::kParts - 1) shared.turn[group ^ 1].arrive_once_a_warp();
      };
      if (kMayTranspose && shape.transposed)
        sum_steps<Item::kMayBeEmpty, TransposedWeights>(sums[part], steps, cursor, issued);
      else sum_steps<Item::kMayBeEmpty, PlainWeights>(sums[part], steps, cursor, issued);
    }

    // Epilogue, by the last block to finish its part of the sum.
    if constexpr (SPLIT_SUMS) {
      if (!item.combine(sums[0], shape, group, locate(threadIdx.x % kWarpgroup / kWarp * kWarpPixels) >= 0)) continue;
    }
    const Rows rows = item.rows(place * kGroupPixels, shape, output);
    if constexpr (Item::kParts == 1) writer.write(sums[0], channels.first, locate, rows);
    else writer.write(sums, channels.first, locate, rows);
  }
}

// An Item is a tile, or a split's share of one. It has its `channel_tile`, and the `steps` of each of its kParts sets
// of sums. Its indices stop at `end`. `load` fills a stage for each step, and `locate` and `rows` find its pixels in
// the output.
template <class Item, class Shape>
RC_DEVICE void run_items(const TensorMap& x, const TensorMap& w, const Shape& shape, const Output& output) {
  // Set up, while the kernel before this one may still run.
  const Shared shared;
  const int group = warp_index() / kGroupWarps;
  if (threadIdx.x < kGroups) shared.turn[threadIdx.x].init(kGroupWarps);
  if (threadIdx.x == kGroups * kWarpgroup) prefetch_tensormap(x), prefetch_tensormap(w);
  shared.pipeline.init(1, kGroupsOnATile * kGroupWarps);
  griddepcontrol_wait();

  if (group == kGroups) {  // Producer: one thread issues every TMA load.
    setmaxnreg_dec<kProducerRegisters>();
    if (threadIdx.x == kGroups * kWarpgroup) {
      Producer producer{shared, w};
      for (int index = cluster_index(); index < Item::end(shape); index += cluster_count()) {
        Item(index, shape, output).load(producer, x, shape, output);
        producer.has_weights = Item::is_resident(shape);
      }
    }
  } else {  // Consumers: wgmma, then the epilogue.
    setmaxnreg_inc<kConsumerRegisters>();
    consume<Item>(shared, shape, output, group);
  }
  Pipeline::end();
}

}  // namespace rc
