// The data gradient by its definition, for few channels and for depthwise. A thread sums one element of x, over the
// taps of its phase alone. Built with RC_TYPE.
#include "common/epilogue.h"
#include "portable/gradients/arguments.h"
#include "portable/indexing.h"

namespace rc {

using Element = RC_TYPE;
constexpr int kThreads = 256;

// An input's taps along one axis: the first's output, which may lie outside y, and its place in the weights.
struct Walk {
  u32 taps, output, tap;
};

// Peels the axis's coordinate off an index into x.
RC_DEVICE Walk walk_of(const PhaseAxis& axis, u32& index) {
  u32 input = peel(index, axis.size);
  const Phase& phase = axis.phases[peel(input, axis.count)];
  return {phase.taps.value * phase.meets_taps, input - phase.padding, phase.last_tap};
}

template <class Visit>
RC_DEVICE void for_each_tap(Walk walk, const PhaseAxis& axis, const Axis& outputs, const Element* y, const Element* w,
                            Visit visit) {
  RC_ROLLED for (; walk.taps; --walk.taps, walk.output += outputs.dilation, walk.tap -= axis.tap_step) {
    if (walk.output < outputs.size) visit(y + walk.output * outputs.pitch, w + walk.tap * axis.tap_pitch);
  }
}

RC_KERNEL(kThreads, 2)
RC_NAME(const Element* y, const Element* w, void* x, DataShape shape, Epilogue epilogue) {
  const Image& image = shape.image;
  const u32 index = block_x() * kThreads + thread_index();
  u32 rest = index;
  const u32 inner = peel(rest, shape.x_inner);
  const Walk along_w = walk_of(shape.axes[2], rest), along_h = walk_of(shape.axes[1], rest);
  const Walk along_d = walk_of(shape.axes[0], rest);
  const u32 channel = inner + peel(rest, shape.x_outer);
  if (rest >= shape.images) return;

  u32 group = channel;
  w += peel(group, shape.x_group) * shape.filter.row_pitch;
  w += group * image.inner.value * shape.filter_pitch;
  y += rest * image.image_pitch + group * image.group_pitch;
  Sum<Element> sum = 0;
  const auto add_channels = [&](const Element* y, const Element* w) {
    RC_ROLLED for (u32 k = 0; k < image.inner.value; ++k, y += image.outer_pitch, w += shape.filter_pitch) {
      sum += widen(InputElements<Element>::transform(*y)) * widen(WeightElements<Element>::transform(*w));
    }
  };
  for_each_tap(along_d, shape.axes[0], image.d, y, w, [&](const Element* y, const Element* w) {
    for_each_tap(along_h, shape.axes[1], image.h, y, w, [&](const Element* y, const Element* w) {
      for_each_tap(along_w, shape.axes[2], image.w, y, w, add_channels);
    });
  });
  const auto late = read_again(Parameters<Element, DataShape>{y, w, x, shape, epilogue});
  store_output(late.epilogue, late.y, index, sum, channel);
}

}  // namespace rc
