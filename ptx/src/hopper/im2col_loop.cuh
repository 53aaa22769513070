// What the kernels that gather with TMA's im2col mode share. One thread loads a tile's pixels and weights for each
// step, and two warpgroups multiply them with wgmma. Blocks persist over many tiles.
//
// The host defines PINGPONG (each warpgroup has its own tile, and stores it while the other multiplies; else they share
// one), SPLIT_SUMS, PIXEL_MAJOR, and SHARED_BYTES, which it launches with. In a CLUSTER, blocks share their weights.
#pragma once
#define TRANSPOSE_A PIXEL_MAJOR
#include "hopper/epilogue/store.cuh"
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

// Waits for an empty stage, and fills it. `load_pixels(stage, full)` issues the loads of the input.
template <class LoadPixels>
RC_DEVICE void fill_stage(const Shared& shared, Cursor& cursor, const TensorMap& w, WeightPlace weights,
                          LoadPixels load_pixels) {
  const u32 stage = shared.stages + cursor.slot * kStageBytes;
  const Mbarrier full = shared.pipeline.full[cursor.slot];
  shared.pipeline.empty[cursor.slot].wait(cursor.parity ^ 1);
  full.arrive_expect_tx(kStepBytes);
  load_pixels(stage, full);
  load_step_weights<CLUSTER>(stage + kPixelBytes, w, full, weights);
  cursor.advance(STAGES);
}

// `issued` runs once the last products are under way.
template <bool MayBeEmpty, class Issued>
RC_DEVICE void sum_steps(Sums (&sums)[BLOCKS], const Shared& shared, Cursor& cursor, int steps, int first_pixel,
                         Issued issued) {
  if constexpr (kSplit) {
    const u32 row = swizzled<ROW>(
        (first_pixel + threadIdx.x % kWarpgroup / kWarp * kWarpPixels + fragment_pixel()) * ROW + fragment_byte());
    clear(sums);
    RC_ROLLED for (int step = 0; step < steps; ++step, cursor.advance(STAGES)) {
      const u32 stage = shared.stages + cursor.slot * kStageBytes;
      shared.pipeline.full[cursor.slot].wait(cursor.parity);
      RC_UNROLL for (int block = 0; block < BLOCKS; ++block)
          add_split_products(sums[block], stage + row + block * kBlockPixels * ROW, stage + kPixelBytes);
      shared.pipeline.release(cursor.slot);
    }
    issued();
  } else {
    // It also ends the life of a split sum's last total, which ptxas would copy between wgmmas.
    if constexpr (SPLIT_SUMS || MayBeEmpty) clear(sums);
    const auto issue = [&](u32 slot, int step) {
      const u32 stage = shared.stages + slot * kStageBytes;
      const u64 pixels = matrix_descriptor<kPixelRow>(stage + first_pixel * ROW);
      const u64 weights = weights_descriptor(stage + kPixelBytes);
      wgmma_fence();
      RC_UNROLL for (int slice = 0; slice < kSlices; ++slice) {
        RC_UNROLL for (int block = 0; block < BLOCKS; ++block) {
          wgmma(sums[block], pixels + block * kBlockPixels * ROW / kChunk + slice * kPixelSliceChunks,
                weights + slice * kWeightSliceChunks, step | slice);
        }
      }
    };
    shared.pipeline.multiply<MayBeEmpty>(cursor, steps, issue, issued);
    pin(sums);
  }
}

template <class Item, class Shape>
RC_DEVICE void consume(const Shared& shared, const Shape& shape, const Output& output, int group) {
  const int place = PINGPONG ? 0 : group;
  typename Item::TileWriter writer(output, shared.staging, group);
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
    writer.prepare(item.channel_tile * TILE_K);
    writer.prefetch_residual(item.channel_tile * TILE_K, locate);
    if constexpr (PINGPONG) shared.turn[group].wait(count / kGroups % 2 ^ group ^ 1);
    RC_UNROLL for (int part = 0; part < Item::kParts; ++part) {
      sum_steps<Item::kMayBeEmpty>(sums[part], shared, cursor, item.steps[part], place * kGroupPixels, [&] {
        if (PINGPONG && part == Item::kParts - 1) shared.turn[group ^ 1].arrive_once_a_warp();
      });
    }

    // Epilogue, by the last block to finish its part of the sum.
    if constexpr (SPLIT_SUMS) {
      if (!item.combine(sums[0], shape, group)) continue;
    }
    if constexpr (Item::kParts == 1) writer.write(sums[0], item.channel_tile * TILE_K, locate);
    else writer.write(sums, item.channel_tile * TILE_K, locate);
  }
}

// An Item is a tile, or a split's share of one. It has its `channel_tile`, and the `steps` of each of its kParts sets
// of sums. Its indices stop at `end`. `load` fills a stage for each step, and `locate` finds one of its pixels in the
// output.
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
      Cursor cursor;
      for (int index = cluster_index(); index < Item::end(shape); index += cluster_count()) {
        Item(index, shape, output).load(shared, cursor, x, w, shape, output);
      }
    }
  } else {  // Consumers: wgmma, then the epilogue.
    setmaxnreg_inc<kConsumerRegisters>();
    consume<Item>(shared, shape, output, group);
  }
  Pipeline::end();
}

}  // namespace rc
