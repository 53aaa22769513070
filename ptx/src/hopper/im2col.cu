// Implicit GEMM over a channels-last input. For each filter tap and each ROW bytes of channels, one thread has TMA
// gather a tile's pixels and its weights, and two warpgroups multiply them with wgmma. Blocks persist over many tiles.
//
// The host defines PINGPONG (each warpgroup has its own tile, and stores it while the other multiplies; else they share
// one), SPLIT_SUMS, and SHARED_BYTES, which it launches with. In a CLUSTER, each block fetches half of the weights.
// With PIXEL_MAJOR it takes a pointwise convolution's channels-first input as it lies, in blocks of one image's pixels.
#define TRANSPOSE_A PIXEL_MAJOR
#include "hopper/epilogue/split_sums.cuh"
#include "hopper/epilogue/store.cuh"
#include "hopper/instructions/tma.cuh"
#include "hopper/pipeline.cuh"
#include "hopper/window.cuh"

using namespace rc;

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

// A tile, and the steps of its reduction that fall to this block.
struct Item {
  u32 tile, split, channel_tile;
  int pixel, first_tap, taps, first_step, steps;
};

RC_DEVICE Item item_at(u32 index, const Im2colShape& shape, const Output& output) {
  Item item;
  item.split = SPLIT_SUMS ? peel(index, shape.splits) : 0;
  item.tile = index;
  item.channel_tile = peel(index, shape.channel_tiles);
  item.pixel = (index * CLUSTER + cluster_rank()) * kTilePixels;
  item.first_tap = 0, item.taps = shape.taps;
  if (shape.slice_taps) {
    const Axis& axis = shape.outer;
    u32 first_image = quotient(index * CLUSTER * kTilePixels, shape.slice);
    u32 last_image = quotient(lesser<int>((index + 1) * CLUSTER * kTilePixels, output.pixels) - 1, shape.slice);
    const int first_corner = peel(first_image, axis.outputs) * axis.stride - axis.pad;
    const int last_corner = peel(last_image, axis.outputs) * axis.stride - axis.pad;
    const int begin = taps_before(0, last_corner, axis), end = taps_before(axis.inputs, first_corner, axis);
    if (first_image == last_image && begin < end)
      item.first_tap = begin * shape.slice_taps, item.taps = (end - begin) * shape.slice_taps;
  }
  item.first_step = 0, item.steps = item.taps * shape.channel_blocks;
  if constexpr (SPLIT_SUMS) {
    const int begin = quotient(item.steps * item.split, shape.splits),
              end = quotient(item.steps * (item.split + 1), shape.splits);
    item.first_step = begin, item.steps = end - begin;
  }
  return item;
}

RC_DEVICE void load_weights(u32 to, const TensorMap& w, Mbarrier done, int channel, int tap, int filter) {
  constexpr int kShare = TILE_K / CLUSTER;
  const int first = cluster_rank() * kShare;
  if constexpr (CLUSTER == 1) tma_load(to, w, done, channel, tap, filter);
  else tma_load_multicast(to + first * ROW, w, done, channel, tap, filter + first);
}

RC_DEVICE void load_planes(u32 to, const TensorMap& x, Mbarrier done, int channel, int first_pixel,
                           const Im2colShape& shape) {
  RC_UNROLL for (int block = 0; block < kTilePixels / kBlockPixels; ++block) {
    u32 image = first_pixel + block * kBlockPixels;
    const int pixel = peel(image, shape.padded_plane);
    tma_load(to + block * kBlockPixels * ROW, x, done, pixel, channel, image);
  }
}

// The flat index in the output of a pixel as tiles count them, or -1.
RC_DEVICE int locate(u32 pixel, const Im2colShape& shape, const Output& output) {
  if constexpr (PIXEL_MAJOR) {
    const u32 within = peel(pixel, shape.padded_plane), image = pixel;
    pixel = within < output.plane.value ? image * output.plane.value + within : output.pixels;
  }
  return pixel < output.pixels ? int(pixel) : -1;
}

RC_DEVICE void produce(const Shared& shared, const TensorMap& x, const TensorMap& w, const Im2colShape& shape,
                       const Output& output) {
  Cursor cursor;
  for (int index = cluster_index(); index < shape.items; index += cluster_count()) {
    const Item item = item_at(index, shape, output);
    const Window window = window_of(item.pixel, shape.axis);
    const int filter = item.channel_tile * TILE_K,
              group_start = quotient(item.channel_tile, shape.tiles_per_group) * shape.group_channels;
    // Taps read the same pixels again. As the inner loop they find them still in L2; channels there read longer runs.
    const int inner_count = shape.taps_inside ? item.taps : shape.channel_blocks;
    int outer = SPLIT_SUMS ? item.first_step / inner_count : 0, inner = item.first_step - outer * inner_count;
    RC_ROLLED for (int left = item.steps; left > 0; --left, cursor.advance(STAGES)) {
      const int tap = item.first_tap + (shape.taps_inside ? inner : outer),
                channel = (shape.taps_inside ? outer : inner) * kStepChannels;
      if (++inner == inner_count) inner = 0, ++outer;
      u16 offset[3];
      u32 rest = tap;
      RC_UNROLL for (int i = 0; i < 2; ++i) offset[i] = peel(rest, shape.axis[i].taps) * shape.axis[i].dilation.value;
      offset[2] = rest * shape.axis[2].dilation.value;

      // Wait for an empty stage, and fill it.
      const u32 stage = shared.stages + cursor.slot * kStageBytes;
      const Mbarrier full = shared.pipeline.full[cursor.slot];
      shared.pipeline.empty[cursor.slot].wait(cursor.parity ^ 1);
      full.arrive_expect_tx(kStepBytes);
      if constexpr (PIXEL_MAJOR) load_planes(stage, x, full, group_start + channel, item.pixel, shape);
      else tma_load_im2col(stage, x, full, shape.rank, group_start + channel, window.corner, window.image, offset);
      load_weights(stage + kPixelBytes, w, full, channel, tap, filter);
      if constexpr (kSplit)
        load_weights(stage + kPixelBytes + kWeightBytes, w, full, channel, tap, output.channels + filter);
    }
  }
}

// `issued` runs once the last products are under way.
template <class Issued>
RC_DEVICE void sum_steps(Sums (&sums)[BLOCKS], const Shared& shared, Cursor cursor, int steps, int first_pixel,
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
    if constexpr (SPLIT_SUMS) clear(sums);  // Ends the life of the last total, which ptxas would copy between wgmmas.
    const auto issue = [&](u32 slot, int step) {
      const u32 stage = shared.stages + slot * kStageBytes;
      const u64 pixels = matrix_descriptor<kPixelRow>(stage + first_pixel * ROW);
      const u64 weights = matrix_descriptor<ROW>(stage + kPixelBytes);
      wgmma_fence();
      RC_UNROLL for (int slice = 0; slice < kSlices; ++slice) {
        RC_UNROLL for (int block = 0; block < BLOCKS; ++block) {
          wgmma(sums[block], pixels + block * kBlockPixels * ROW / kChunk + slice * kPixelSliceChunks,
                weights + slice * kSliceChunks, step | slice);
        }
      }
    };
    shared.pipeline.multiply(cursor, steps, issue, issued);
    pin(sums);
  }
}

RC_DEVICE void consume(const Shared& shared, const Im2colShape& shape, const Output& output, int group) {
  const int place = PINGPONG ? 0 : group;
  Writer writer(output, shared.staging, group);
  Sums sums[BLOCKS] = {};  // ptxas 12 serialises wgmma over sums that start undefined.
  u32 steps_before = 0, count = 0;
  for (int index = cluster_index(); index < shape.items; index += cluster_count(), ++count) {
    const Item item = item_at(index, shape, output);
    const Cursor cursor{steps_before % STAGES, steps_before / STAGES % 2};
    steps_before = (steps_before + item.steps) % (2 * STAGES);
    if (PINGPONG && count % kGroups != group) continue;

    // Multiply, once the other warpgroup has issued its last wgmmas.
    const auto place_of = [&](int pixel) { return locate(item.pixel + place * kGroupPixels + pixel, shape, output); };
    writer.prepare(item.channel_tile * TILE_K);
    writer.prefetch_residual(item.channel_tile * TILE_K, place_of);
    if constexpr (PINGPONG) shared.turn[group].wait(count / kGroups % 2 ^ group ^ 1);
    sum_steps(sums, shared, cursor, item.steps, place * kGroupPixels, [&] {
      if constexpr (PINGPONG) shared.turn[group ^ 1].arrive_once_a_warp();
    });

    // Epilogue, by the last block to finish its part of the sum.
    if constexpr (SPLIT_SUMS) {
      if (!combine_splits(sums, shape.partials, shape.arrivals, item.tile * kGroupsOnATile + place, item.split,
                          shape.splits.value, group))
        continue;
    }
    writer.write(sums, item.channel_tile * TILE_K, place_of);
  }
}

RC_KERNEL((kGroups + 1) * kWarpgroup, 1)
RC_CLUSTER hopper_im2col(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w,
                         const __grid_constant__ Im2colShape shape, const __grid_constant__ Output output) {
  // Set up, while the kernel before this one may still run.
  const Shared shared;
  const int group = warp_index() / kGroupWarps;
  if (threadIdx.x < kGroups) shared.turn[threadIdx.x].init(kGroupWarps);
  if (threadIdx.x == kGroups * kWarpgroup) prefetch_tensormap(x), prefetch_tensormap(w);
  shared.pipeline.init(1, kGroupsOnATile * kGroupWarps);
  griddepcontrol_wait();

  if (group == kGroups) {  // Producer: one thread issues every TMA load.
    setmaxnreg_dec<kProducerRegisters>();
    if (threadIdx.x == kGroups * kWarpgroup) produce(shared, x, w, shape, output);
  } else {  // Consumers: wgmma, then the epilogue.
    setmaxnreg_inc<kConsumerRegisters>();
    consume(shared, shape, output, group);
  }
  Pipeline::end();
}
