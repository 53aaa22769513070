// Implicit GEMM over a channels-last input. For each filter tap and each ROW bytes of channels, one thread has the copy
// engine gather a tile's pixels and its weights, and two warpgroups multiply them. Blocks persist over many tiles.
//
// The host defines STAGES; PINGPONG (each warpgroup has its own tile, and stores it while the other multiplies; else
// they share one); CLUSTER (2 if neighbouring blocks each fetch half of the weights for both); and SPLIT_SUMS.
// With PIXEL_MAJOR it takes a pointwise convolution's channels-first input as it lies, in blocks of one image's pixels.
#include "hopper/epilogue/split_sums.cuh"
#include "hopper/epilogue/store.cuh"
#include "hopper/instructions/tma.cuh"
#include "hopper/window.cuh"

using namespace rc;

constexpr int kGroups = 2, kGroupsOnATile = PINGPONG ? 1 : kGroups;
constexpr int kGroupPixels = BLOCKS * kBlockPixels, kTilePixels = kGroupsOnATile * kGroupPixels;
constexpr int kPixelBytes = kTilePixels * ROW, kStepBytes = kPixelBytes + kWeightStepBytes;
constexpr int kStageBytes = (kStepBytes + 1023) / 1024 * 1024;
constexpr int kPixelRow = PIXEL_MAJOR ? kBlockPixels * sizeof(Input) : ROW;
constexpr int kPixelSliceChunks = PIXEL_MAJOR ? kBlockPixels * kSliceChunks : kSliceChunks;

static_assert(!PIXEL_MAJOR || sizeof(Input) == 2, "wgmma transposes only 16-bit operands");
static_assert(!(SPLIT_SUMS && CLUSTER > 1), "split sums are counted for single blocks");

struct Shared {
  u32 stages = shared_base(), staging = stages + STAGES * kStageBytes;
  Barrier full{staging + kGroups * kStagingBytes}, empty = full[STAGES], turn = empty[STAGES];
};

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
  item.pixel = (index * CLUSTER + blockIdx.x % CLUSTER) * kTilePixels;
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

RC_DEVICE void load_weights(u32 to, const TensorMap& w, Barrier done, int channel, int tap, int filter) {
  constexpr int kShare = TILE_K / CLUSTER;
  const int first = blockIdx.x % CLUSTER * kShare;
  if constexpr (CLUSTER == 1) load_box(to, w, done, channel, tap, filter);
  else load_box_to_pair(to + first * ROW, w, done, channel, tap, filter + first);
}

RC_DEVICE void load_planes(u32 to, const TensorMap& x, Barrier done, int channel, int first_pixel,
                           const Im2colShape& shape) {
  RC_UNROLL for (int block = 0; block < kTilePixels / kBlockPixels; ++block) {
    u32 image = first_pixel + block * kBlockPixels;
    const int pixel = peel(image, shape.padded_plane);
    load_box(to + block * kBlockPixels * ROW, x, done, pixel, channel, image);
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
  for (int index = blockIdx.x / CLUSTER; index < shape.items; index += gridDim.x / CLUSTER) {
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
      const u32 stage = shared.stages + cursor.slot * kStageBytes;
      const Barrier full = shared.full[cursor.slot];
      shared.empty[cursor.slot].wait(cursor.lap ^ 1);
      full.arrive_expecting(kStepBytes);
      if constexpr (PIXEL_MAJOR) load_planes(stage, x, full, group_start + channel, item.pixel, shape);
      else load_im2col(stage, x, full, shape.rank, group_start + channel, window.corner, window.image, offset);
      load_weights(stage + kPixelBytes, w, full, channel, tap, filter);
      if constexpr (kSplit)
        load_weights(stage + kPixelBytes + kWeightBytes, w, full, channel, tap, output.channels + filter);
    }
  }
}

RC_DEVICE void release(Barrier empty) {
  if constexpr (CLUSTER == 1) empty.arrive_once_a_warp();
  else if (lane_index() < CLUSTER) empty.arrive_in_block(lane_index());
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
      shared.full[cursor.slot].wait(cursor.lap);
      RC_UNROLL for (int block = 0; block < BLOCKS; ++block)
          add_split_products(sums[block], stage + row + block * kBlockPixels * ROW, stage + kPixelBytes);
      release(shared.empty[cursor.slot]);
    }
    issued();
  } else {
    if constexpr (SPLIT_SUMS) clear(sums);  // Ends the life of the last total, which ptxas would copy between wgmmas.
    u32 previous = 0;
    RC_ROLLED for (int step = 0; step < steps; ++step, cursor.advance(STAGES)) {
      const u32 stage = shared.stages + cursor.slot * kStageBytes;
      const u64 pixels = descriptor<kPixelRow>(stage + first_pixel * ROW), weights = descriptor(stage + kPixelBytes);
      shared.full[cursor.slot].wait(cursor.lap);
      begin_products();
      RC_UNROLL for (int slice = 0; slice < kSlices; ++slice) {
        RC_UNROLL for (int block = 0; block < BLOCKS; ++block) {
          multiply(sums[block], pixels + block * kBlockPixels * ROW / kChunk + slice * kPixelSliceChunks,
                   weights + slice * kSliceChunks, step | slice);
        }
      }
      commit_products();
      await_products<1>();
      if (step) release(shared.empty[previous]);
      previous = cursor.slot;
    }
    issued();
    await_products<0>();
    release(shared.empty[previous]);
    RC_UNROLL for (int block = 0; block < BLOCKS; ++block) pin(sums[block]);
  }
}

RC_DEVICE void consume(const Shared& shared, const Im2colShape& shape, const Output& output, int group) {
  const int place = PINGPONG ? 0 : group;
  Writer writer(output, shared.staging, group);
  Sums sums[BLOCKS] = {};  // ptxas 12 serialises wgmma over sums that start undefined.
  u32 steps_before = 0, count = 0;
  for (int index = blockIdx.x / CLUSTER; index < shape.items; index += gridDim.x / CLUSTER, ++count) {
    const Item item = item_at(index, shape, output);
    const Cursor cursor{steps_before % STAGES, steps_before / STAGES % 2};
    steps_before = (steps_before + item.steps) % (2 * STAGES);
    if (PINGPONG && count % kGroups != group) continue;
    writer.prepare(item.channel_tile * TILE_K);
    if constexpr (PINGPONG) shared.turn[group].wait(count / kGroups % 2 ^ group ^ 1);
    sum_steps(sums, shared, cursor, item.steps, place * kGroupPixels, [&] {
      if constexpr (PINGPONG) shared.turn[group ^ 1].arrive_once_a_warp();
    });
    if constexpr (SPLIT_SUMS) {
      if (!combine_splits(sums, shape.partials, shape.arrivals, item.tile * kGroupsOnATile + place, item.split,
                          shape.splits.value, group))
        continue;
    }
    const int first = item.pixel + place * kGroupPixels;
    writer.write(sums, item.channel_tile * TILE_K, [&](int pixel) { return locate(first + pixel, shape, output); });
  }
}

RC_KERNEL((kGroups + 1) * kWarpgroup, 1)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
    hopper_im2col(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w,
                  const __grid_constant__ Im2colShape shape, const __grid_constant__ Output output) {
  const Shared shared;
  const int group = warp_index() / kGroupWarps;
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(kGroupsOnATile * kGroupWarps * CLUSTER);
    if (threadIdx.x < kGroups) shared.turn[threadIdx.x].init(kGroupWarps);
    publish_barriers();
  }
  if (threadIdx.x == kGroups * kWarpgroup) prefetch_map(x), prefetch_map(w);
  if constexpr (CLUSTER > 1) sync_cluster();
  else __syncthreads();
  await_earlier_kernels();

  if (group == kGroups) {
    give_up_registers<40>();
    if (threadIdx.x == kGroups * kWarpgroup) produce(shared, x, w, shape, output);
  } else {
    claim_registers<232>();
    consume(shared, shape, output, group);
  }
  if constexpr (CLUSTER > 1) sync_cluster();  // A block's barriers must outlive its neighbour's last arrival.
}
