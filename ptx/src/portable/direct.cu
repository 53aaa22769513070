// Convolution by its definition, for few channels and for depthwise, where matrix tiles would be nearly empty.
// A thread sums one pixel's window for one output channel, or for four of the same group. Built with RC_TYPE.
#include "common/epilogue.h"
#include "portable/indexing.h"

namespace rc {

using Element = RC_TYPE;
constexpr int kThreads = 256;
constexpr int kManyChannels = 4;

// Adds the products at one tap, over the channels of the group. `depth` is that of the tap's first channel.
template <int Channels>
RC_DEVICE void add_tap(Sum<Element> (&sums)[Channels], const Element* x, const Element* const (&filters)[Channels],
                       const ConvShape& shape, u32 outer_channels, u32 depth) {
  const Image& image = shape.image;
  const u32 outer_depth = image.d.taps.value * image.h.taps.value * image.w.taps.value * image.inner.value;
  const i64 weight_step = shape.filter.run.value == 1 ? shape.filter.run_pitch : 1;  // from one inner channel to the next
  RC_ROLLED for (u32 outer = 0; outer < outer_channels; ++outer, x += image.outer_pitch, depth += outer_depth) {
    i64 offset = filter_offset(shape.filter, depth);
    RC_ROLLED for (u32 inner = 0; inner < image.inner.value; ++inner, offset += weight_step) {
      const auto value = widen(InputElements<Element>::transform(x[inner]));
      RC_UNROLL for (int i = 0; i < Channels; ++i) {
        sums[i] += value * widen(WeightElements<Element>::transform(filters[i][offset]));
      }
    }
  }
}

template <int Channels>
RC_DEVICE void sum_window(Sum<Element> (&sums)[Channels], const Element* x, const Element* w, const ConvShape& shape,
                          u32 outer_channels, u32 row, u32 channel, u32 count) {
  const Image& image = shape.image;
  const Corner corner = corner_of(image, output_position(image, row));
  const Element* filters[Channels];
  RC_UNROLL for (u32 i = 0; i < Channels; ++i) filters[i] = w + (channel + lesser(i, count - 1)) * shape.filter.row_pitch;

  RC_ROLLED for (u32 t = 0; t < image.d.taps.value; ++t) {
    const u32 d = t * image.d.dilation;
    if (corner.d + d >= image.d.size) continue;
    RC_ROLLED for (u32 r = 0; r < image.h.taps.value; ++r) {
      const u32 h = r * image.h.dilation;
      if (corner.h + h >= image.h.size) continue;
      const Element* line = x + corner.offset + d * image.d.pitch + h * image.h.pitch;
      const u32 first_tap = (t * image.h.taps.value + r) * image.w.taps.value;
      RC_ROLLED for (u32 s = 0; s < image.w.taps.value; ++s) {
        const u32 along = s * image.w.dilation;
        if (corner.w + along >= image.w.size) continue;
        add_tap(sums, line + along * image.w.pitch, filters, shape, outer_channels, (first_tap + s) * image.inner.value);
      }
    }
  }
}

RC_KERNEL(kThreads, 2)
RC_NAME(const Element* x, const Element* w, void* y, ConvShape shape, Epilogue epilogue, DirectBlock layout) {
  RC_FIX_SIZES(shape, epilogue);
  const Product& product = shape.product;
  u32 block = block_x(), pixel_lane = thread_index();
  const u32 channel_lane = peel(pixel_lane, layout.channel_lanes);
  u32 group = peel(block, product.column_tiles) * layout.channel_lanes.value + channel_lane;
  const u32 column = peel(group, layout.runs_a_group) * layout.channels_a_thread;
  const u32 row = block * quotient(kThreads, layout.channel_lanes) + pixel_lane;
  if (row >= product.rows || group >= product.groups.value) return;

  const u32 channel = group * product.columns + column, count = lesser(layout.channels_a_thread, product.columns - column);
  x += group * shape.image.group_pitch;
  Sum<Element> sums[kManyChannels] = {};
  if (layout.channels_a_thread == 1) {
    Sum<Element> sum[1] = {};
    sum_window(sum, x, w, shape, layout.outer_channels, row, channel, count);
    sums[0] = sum[0];
  } else {
    sum_window(sums, x, w, shape, layout.outer_channels, row, channel, count);
  }
  RC_ROLLED for (u32 i = 0; i < count; ++i) {
    store_output(epilogue, y, output_offset(shape.output, row, channel + i), sums[0], channel + i);
    RC_UNROLL for (int next = 1; next < kManyChannels; ++next) sums[next - 1] = sums[next];  // an index would need a stack
  }
}

}  // namespace rc
