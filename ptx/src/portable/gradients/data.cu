// The data gradient, and so the transposed convolution, as an implicit GEMM. The inputs of one phase meet the same
// taps, which makes each phase a convolution of y with stride 1. A block works in one phase, and multiplies no zero
// that a stride would insert. The weights come with y's channels last.
#include "portable/gradients/arguments.h"
#include "portable/windows.h"

namespace rc {

// Depth runs over (taps along D, H and W, channel).
struct Depth {
  u32 d, h, w, channel;
};

RC_DEVICE Depth depth_at(const Image& image, u32 k) {
  const u32 channel = peel(k, image.inner), w = peel(k, image.w.taps), h = peel(k, image.h.taps);
  return {k, h, w, channel};
}

struct PhaseWindows : Windows {
  RC_DEVICE Column column(u32 k) const {
    const Depth at = depth_at(image, k);
    const u32 d = at.d * image.d.dilation, h = at.h * image.h.dilation, w = at.w * image.w.dilation;
    const i64 offset = at.channel * image.outer_pitch + d * image.d.pitch + h * image.h.pitch + w * image.w.pitch;
    return {k < depth ? d : kNowhere, h, w, 0, offset};
  }
};

// `base` is at the phase's last tap, from which it walks backwards.
struct PhaseWeights : Weights<Element> {
  const Image& image;
  const PhaseAxis (&axes)[3];

  RC_DEVICE Column column(u32 k) const {
    const Depth at = depth_at(image, k);
    const u32 tap = at.d * axes[0].tap_step * u32(axes[0].tap_pitch) +
                    at.h * axes[1].tap_step * u32(axes[1].tap_pitch) + at.w * axes[2].tap_step * u32(axes[2].tap_pitch);
    return {i64(at.channel) - tap, k < depth};
  }
};

// The convolution that a block's phase amounts to.
struct PhaseProduct {
  Product product;
  Image image;
  Place place;
  i64 last_tap = 0, first_input = 0;

  RC_DEVICE explicit PhaseProduct(const DataShape& shape) : product(shape.product), image(shape.image) {
    product.rows = shape.images;
    product.depth = image.inner.value;
    u32 block = block_x();
    enter(shape.axes[2], image.w, block);
    enter(shape.axes[1], image.h, block);
    enter(shape.axes[0], image.d, block);
    place = place_of_block(product, block);
  }

  RC_DEVICE void enter(const PhaseAxis& whole, Axis& axis, u32& block) {
    const u32 number = peel(block, whole.count);
    const Phase phase = whole.phases[number];
    axis.outputs = phase.inputs, axis.taps = phase.taps, axis.padding = phase.padding, axis.stride = 1;
    product.rows *= phase.inputs.value;
    product.depth *= phase.taps.value * phase.meets_taps;
    last_tap += phase.last_tap * whole.tap_pitch;
    first_input += number * whole.x_pitch;
  }
};

// Where a phase's rows lie in x.
struct Scatter {
  const DataShape& shape;
  const PhaseProduct& phase;
  u32 along_rows, wide;
};

RC_DEVICE i64 output_offset(const Scatter& to, u32 row, u32 channel) {
  const Position at = output_position(to.phase.image, row);
  const auto along = [&](int axis, u32 input) {
    return input * to.shape.axes[axis].count.value * to.shape.axes[axis].x_pitch;
  };
  const i64 pixel = to.phase.first_input + along(0, at.d) + along(1, at.h) + along(2, at.w);
  return at.image * to.shape.x_image_pitch + pixel + channel * to.shape.x_channel_pitch;
}

RC_KERNEL(kThreads, RC_BLOCKS)
RC_NAME(const Element* y, const Element* w, void* x, DataShape shape, Epilogue epilogue) {
  // Find the phase. The grid suits the one with the most inputs.
  const PhaseProduct phase(shape);
  const Product& product = phase.product;
  if (phase.place.row >= product.rows) return;

  // Sum over its taps.
  const u32 group = phase.place.group;
  PhaseWindows windows = {{{}, y + group * shape.image.group_pitch, phase.image, product.depth}};
  const Element* const last_tap = w + group * shape.image.inner.value + phase.last_tap;
  PhaseWeights weights = {{{}, last_tap, shape.filter, product.depth}, phase.image, shape.axes};
  TileProduct<PhaseWindows, PhaseWeights> tile(windows, shape.image.access, weights, product, phase.place);
  tile.sum(Patterns<kChunks, kChunks>());

  // Write its inputs, which lie a stride apart.
  const auto late = read_again(Parameters<Element, DataShape>{y, w, x, shape, epilogue});
  const PhaseProduct again(late.shape);
  const Scatter scatter = {late.shape, again, late.shape.x_channel_pitch != 1, late.shape.wide};
  tile.write(again.product, scatter, late.epilogue, late.y, again.place);
}

}  // namespace rc
