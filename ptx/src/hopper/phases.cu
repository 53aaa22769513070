// A strided data gradient, or transposed convolution. Outputs a stride apart meet the same filter taps and form a
// phase, which is a convolution of stride 1. A tile belongs to one phase, so no inserted zero is ever multiplied.
//
// With PAIRS, it has both phases of a stride of 2 along W, one after the other, and stores them together.
#include "hopper/im2col_loop.cuh"

using namespace rc;

static_assert(!SPLIT_SUMS && !PIXEL_MAJOR, "phases make enough tiles, and need gathering");
static_assert(STORE_BYTES < 32 && (!PLANAR || STORE_BYTES == sizeof(Out) || PAIRS),
              "neighbours in a row belong to different phases");

// Items go by channels, then by phase, then by pixels, so that those which read the same input run together. Or one
// block takes all of a tile's phases `together`: blocks drift apart, and lines that two of them share leave L2 half
// full.
struct Item {
  static constexpr int kParts = 1 + PAIRS;
  static constexpr bool kMayBeEmpty = true;  // a phase that no tap reaches is the epilogue of zero
  u32 channel_tile, phase;
  int pixel, steps[kParts];

  RC_DEVICE static bool is_resident(const PhasesShape&) { return false; }

  RC_DEVICE static int end(const PhasesShape& shape) {
    if (!shape.together) return shape.tiles * shape.phases.value;
    const u32 own_tiles = quotient(shape.tiles - cluster_index() + shape.clusters.value - 1, shape.clusters);
    return own_tiles * shape.phases.value * shape.clusters.value;
  }

  // Phases differ in their work, so their order turns, and each block and warpgroup has its share of all of them.
  RC_DEVICE Item(u32 index, const PhasesShape& shape, const Output&) {
    u32 turned;
    if (shape.together) {
      u32 round = quotient(index, shape.clusters);
      const u32 own = peel(round, shape.phases);
      turned = own + round;
      index = round * shape.clusters.value + cluster_index();
      channel_tile = peel(index, shape.channel_tiles);
    } else {
      channel_tile = peel(index, shape.channel_tiles);
      const u32 own = peel(index, shape.phases);
      turned = own + quotient(index * shape.phases.value * shape.channel_tiles.value, shape.clusters) * shape.rotation;
    }
    phase = peel(turned, shape.phases);
    pixel = (index * CLUSTER + cluster_rank()) * kTilePixels;
    RC_UNROLL for (int part = 0; part < kParts; ++part) {
      u32 rest = phase;
      steps[part] = shape.channel_blocks;
      RC_UNROLL for (int i = 0; i < 3; ++i) steps[part] *= shape.phase_axis[i].taps[phase_along(i, rest, part, shape)];
    }
  }

  // Peels an axis's phase off `rest`.
  RC_DEVICE static u32 phase_along(int axis, u32& rest, int part, const PhasesShape& shape) {
    return PAIRS && axis == 0 ? part : peel(rest, shape.phase_axis[axis].phases);
  }

  RC_DEVICE void load(Producer& producer, const TensorMap& x, const PhasesShape& shape, const Output& output) const {
    RC_UNROLL for (int part = 0; part < kParts; ++part) load_part(part, producer, x, shape, output);
  }

  RC_DEVICE void load_part(int part, Producer& producer, const TensorMap& x, const PhasesShape& shape,
                           const Output& output) const {
    const Window window = window_of(pixel, shape.axis);
    const TileChannels channels(channel_tile, shape.groups);
    WeightPlace weights = channels.weights(shape.transposed, shape.taps, output);
    int first_tap = 0, counts[3], first_offset[3], along[3] = {}, channel = 0;
    u32 rest = phase;
    RC_UNROLL for (int i = 0; i < 3; ++i) {
      const PhaseAxis& axis = shape.phase_axis[i];
      const u32 own = phase_along(i, rest, part, shape);
      first_tap += axis.first_tap[own];
      counts[i] = axis.taps[own];
      first_offset[i] = axis.first_offset[own];
    }
    // The taps are the inner loop: they read the same pixels again, and find them in L2.
    RC_ROLLED for (int left = steps[part]; left > 0; --left) {
      u16 offset[3];
      int tap = first_tap;
      RC_UNROLL for (int i = 0; i < 3; ++i) {
        offset[i] = first_offset[i] + along[i] * shape.phase_axis[i].offset_step;
        tap += along[i] * shape.phase_axis[i].tap_step;
      }
      weights.channel = channel, weights.tap = tap;
      producer.fill(weights, [&](u32 stage, Mbarrier full) {
        tma_load_im2col(stage, x, full, shape.rank, channels.x_channel + channel, window.corner,
                        window.image + channels.x_image, offset);
      });
      bool carry = true;
      RC_UNROLL for (int i = 0; i < 3; ++i) {
        along[i] += carry;
        carry = along[i] == counts[i];
        if (carry) along[i] = 0;
      }
      if (carry) channel += kStepChannels;
    }
  }

  RC_DEVICE Rows rows(u32, const PhasesShape&, const Output&) const { return {}; }  // its Writers ask for none

  // The flat index in the output of one of its pixels, or -1.
  RC_DEVICE int locate(u32 place, int part, const PhasesShape& shape, const Output&) const {
    place += pixel;
    bool inside = place < shape.pixels;
    u32 rest = phase, flat = 0, pitch = 1;
    RC_UNROLL for (int i = 0; i < 3; ++i) {
      const PhaseAxis& axis = shape.phase_axis[i];
      const u32 position = peel(place, shape.axis[i].outputs) * axis.stride + phase_along(i, rest, part, shape);
      inside &= position < axis.size;
      flat += position * pitch;
      pitch *= axis.size;
    }
    return inside ? int(place * pitch + flat) : -1;
  }
};

RC_KERNEL((kGroups + 1) * kWarpgroup, 1)
RC_CLUSTER hopper_phases(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w,
                         const __grid_constant__ PhasesShape shape, const __grid_constant__ Output output) {
  run_items<Item>(x, w, shape, output);
}
