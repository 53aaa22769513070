// Implicit GEMM over a channels-last input: a step is one filter tap and ROW bytes of channels.
//
// With PIXEL_MAJOR it takes a pointwise convolution's channels-first input as it lies, in blocks of one image's pixels.
#include "hopper/im2col_loop.cuh"
// After it, since it chooses how wgmma reads its operands.
#include "hopper/epilogue/split_sums.cuh"

using namespace rc;

static_assert(!PIXEL_MAJOR || STORE_BYTES < 32, "planes that are padded to whole blocks are not one run");

RC_DEVICE void load_planes(u32 to, const TensorMap& x, Mbarrier done, int channel, int first_pixel,
                           const Im2colShape& shape) {
  RC_UNROLL for (int block = 0; block < kTilePixels / kBlockPixels; ++block) {
    u32 image = first_pixel + block * kBlockPixels;
    const int pixel = peel(image, shape.padded_plane);
    tma_load(to + block * kBlockPixels * ROW, x, done, pixel, channel, image);
  }
}

// A tile, and the steps of its reduction that fall to this block.
struct Item {
  static constexpr int kParts = 1;
  static constexpr bool kMayBeEmpty = false;
  u32 tile, split, channel_tile;
  int pixel, first_tap, taps, first_step, steps[kParts];

  RC_DEVICE static int end(const Im2colShape& shape) { return shape.items; }
  RC_DEVICE static bool is_resident(const Im2colShape& shape) { return !SPLIT_SUMS && CLUSTER == 1 && shape.resident; }

  RC_DEVICE Item(u32 index, const Im2colShape& shape, const Output& output) {
    split = SPLIT_SUMS ? peel(index, shape.splits) : 0;
    tile = index;
    channel_tile = peel(index, shape.channel_tiles);
    pixel = (index * CLUSTER + cluster_rank()) * kTilePixels;
    first_tap = 0, taps = shape.taps;
    if (shape.slice_taps) skip_padding(index, shape, output);
    const int all = taps * shape.channel_blocks;
    first_step = SPLIT_SUMS ? quotient(all * split, shape.splits) : 0;
    steps[0] = SPLIT_SUMS ? quotient(all * (split + 1), shape.splits) - first_step : all;
  }

  // Leaves out the slowest axis's taps for which all the cluster's pixels would read padding.
  RC_DEVICE void skip_padding(u32 pixel_tile, const Im2colShape& shape, const Output& output) {
    const Axis& axis = shape.outer;
    u32 first_image = quotient(pixel_tile * CLUSTER * kTilePixels, shape.slice);
    u32 last_image = quotient(lesser<int>((pixel_tile + 1) * CLUSTER * kTilePixels, output.pixels) - 1, shape.slice);
    const int first_corner = peel(first_image, axis.outputs) * axis.stride - axis.pad;
    const int last_corner = peel(last_image, axis.outputs) * axis.stride - axis.pad;
    const int begin = taps_before(0, last_corner, axis), end = taps_before(axis.inputs, first_corner, axis);
    if (first_image == last_image && begin < end) {
      first_tap = begin * shape.slice_taps;
      taps = (end - begin) * shape.slice_taps;
    }
  }

  RC_DEVICE void load(Producer& producer, const TensorMap& x, const Im2colShape& shape, const Output& output) const {
    const TileChannels channels(channel_tile, shape.groups);
    const WeightPlace weights = channels.weights(shape.transposed, shape.taps, output);
    if (PIXEL_MAJOR || shape.rank == 0) load_matrix(producer, x, shape, channels, weights);
    else load_taps(producer, x, shape, channels, weights);
  }

  RC_DEVICE void load_matrix(Producer& producer, const TensorMap& x, const Im2colShape& shape,
                             const TileChannels& channels, WeightPlace weights) const {
    weights.channel = first_step * kStepChannels;
    RC_ROLLED for (int left = steps[0]; left > 0; --left, weights.channel += kStepChannels) {
      producer.fill(weights, [&](u32 stage, Mbarrier full) {
        const int channel = channels.x_channel + weights.channel;
        if constexpr (PIXEL_MAJOR) load_planes(stage, x, full, channel, pixel, shape);
        else tma_load(stage, x, full, channel, pixel, channels.x_image);
      });
    }
  }

  RC_DEVICE void load_taps(Producer& producer, const TensorMap& x, const Im2colShape& shape,
                           const TileChannels& channels, WeightPlace weights) const {
    const Window window = window_of(pixel, shape.axis);
    // Taps read the same pixels again. As the inner loop they find them still in L2; channels there read longer runs.
    const int inner_count = shape.taps_inside ? taps : shape.channel_blocks;
    int outer = SPLIT_SUMS ? first_step / inner_count : 0, inner = first_step - outer * inner_count;
    RC_ROLLED for (int left = steps[0]; left > 0; --left) {
      weights.tap = first_tap + (shape.taps_inside ? inner : outer);
      weights.channel = (shape.taps_inside ? outer : inner) * kStepChannels;
      if (++inner == inner_count) inner = 0, ++outer;
      u16 offset[3];
      u32 rest = weights.tap;
      RC_UNROLL for (int i = 0; i < 2; ++i) offset[i] = peel(rest, shape.axis[i].taps) * shape.axis[i].dilation.value;
      offset[2] = rest * shape.axis[2].dilation.value;
      producer.fill(weights, [&](u32 stage, Mbarrier full) {
        tma_load_im2col(stage, x, full, shape.rank, channels.x_channel + weights.channel, window.corner,
                        window.image + channels.x_image, offset);
      });
    }
  }

  RC_DEVICE bool combine(Sums (&sums)[BLOCKS], const Im2colShape& shape, int group, bool has_pixels) const {
    return combine_splits(sums, shape.partials, shape.arrivals, tile * kGroups + group, split, shape.splits.value,
                          group, has_pixels);
  }

  RC_DEVICE Rows rows(u32 place, const Im2colShape&, const Output& output) const {
    return Rows::of_planes(output, pixel + place);
  }

  // The flat index in the output of one of its pixels, or -1.
  RC_DEVICE int locate(u32 place, int, const Im2colShape& shape, const Output& output) const {
    place += pixel;
    if constexpr (PIXEL_MAJOR) {
      const u32 within = peel(place, shape.padded_plane), image = place;
      place = within < output.plane.value ? image * output.plane.value + within : output.pixels;
    }
    return place < output.pixels ? int(place) : -1;
  }
};

RC_KERNEL((kGroups + 1) * kWarpgroup, 1)
RC_CLUSTER hopper_im2col(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w,
                         const __grid_constant__ Im2colShape shape, const __grid_constant__ Output output) {
  run_items<Item>(x, w, shape, output);
}
