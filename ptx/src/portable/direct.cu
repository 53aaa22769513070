// Convolution by its definition, for few channels and for depthwise, where matrix tiles would be nearly empty.
// A thread sums one pixel's window for one output channel, or for four of the same group. Built with RC_TYPE, and with
// RC_WIDE_SUMS for int8 sums so long that they may leave int32.
#include "common/epilogue.h"
#include "portable/indexing.h"

namespace rc {

using Element = RC_TYPE;
#ifdef RC_WIDE_SUMS
using Total = i64;
#else
using Total = Sum<Element>;
#endif
constexpr int kThreads = 256;
constexpr int kManyChannels = 4;

// Hides how an offset grows. Left to itself, the compiler keeps a pointer for each load at each of five loop levels.
RC_DEVICE i64 opaque(i64 offset) {
#if RC_AMD
  asm("" : "+v"(offset));
#else
  asm("" : "+l"(offset));
#endif
  return offset;
}

// The taps along one axis that fall inside the image.
struct Taps {
  u32 first, stop;
};

RC_DEVICE Taps taps_inside(const Axis& axis, const Divisor& dilation, i32 corner) {
  const auto taps_before = [&](i32 edge) {
    return edge > corner ? lesser(quotient(edge - corner - 1, dilation) + 1, axis.taps.value) : 0;
  };
  return {taps_before(0), taps_before(axis.size)};
}

// One thread's outputs, and its window.
template <int Channels> class Window {
  const Image& image;
  const DirectBlock& layout;
  const Element* input;
  const Element* filters[Channels];
  Taps d, h, w;

 public:
  Total sums[Channels] = {};

  RC_DEVICE Window(const Element* input, const Element* weights, const ConvShape& shape, const DirectBlock& layout,
                   u32 row, u32 channel, u32 count)
      : image(shape.image), layout(layout), input(input) {
    const Corner corner = corner_of(image, output_position(image, row));
    d = taps_inside(image.d, layout.dilations[0], corner.d);
    h = taps_inside(image.h, layout.dilations[1], corner.h);
    w = taps_inside(image.w, layout.dilations[2], corner.w);
    RC_UNROLL for (u32 i = 0; i < Channels; ++i) {
      filters[i] = weights + (channel + lesser(i, count - 1)) * shape.filter.row_pitch;
    }

    i64 x = corner.offset + w.first * image.w.dilation * image.w.pitch;
    i64 weight = w.first * layout.tap_step;
    RC_ROLLED for (u32 outer = 0; outer < layout.outer_channels; ++outer, x += image.outer_pitch) {
      RC_ROLLED for (u32 inner = 0; inner < image.inner.value; ++inner) {
        add_channel(x + inner, weight + inner * layout.inner_step);
      }
      weight += layout.outer_step;
    }
  }

 private:
  RC_DEVICE void add_channel(i64 x, i64 weight) {
    RC_ROLLED for (u32 t = d.first; t < d.stop; ++t) {
      i64 line = x + t * image.d.dilation * image.d.pitch + h.first * image.h.dilation * image.h.pitch;
      i64 line_weight = weight + (t * image.h.taps.value + h.first) * image.w.taps.value * layout.tap_step;
      RC_ROLLED for (u32 r = h.first; r < h.stop; ++r) {
        add_line(opaque(line), opaque(line_weight));
        line += image.h.dilation * image.h.pitch;
        line_weight += image.w.taps.value * layout.tap_step;
      }
    }
  }

  // Three taps at a time, the commonest width, so that their loads overlap.
  RC_DEVICE void add_line(i64 x, i64 weight) {
    constexpr int kAtOnce = 3;
    u32 left = w.stop - w.first;
    RC_ROLLED for (; left >= kAtOnce; left -= kAtOnce) {
      RC_UNROLL for (int tap = 0; tap < kAtOnce; ++tap) add_tap(x, weight);
    }
    RC_ROLLED for (; left; --left) add_tap(x, weight);
  }

  RC_DEVICE void add_tap(i64& x, i64& weight) {
    const auto value = widen(InputElements<Element>::transform(input[x]));
    RC_UNROLL for (int i = 0; i < Channels; ++i) {
      sums[i] += value * widen(WeightElements<Element>::transform(filters[i][weight]));
    }
    x = opaque(x + image.w.dilation * image.w.pitch);
    weight = opaque(weight + layout.tap_step);
  }
};

#ifdef RC_WIDE_SUMS
// A result beyond int32 saturates.
RC_DEVICE void store_output(const Epilogue& epilogue, void* y, i64 index, i64 sum, u32 channel) {
  constexpr i64 kLargest = 0x7fffffff;
  if (sum == i32(sum)) return store_output(epilogue, y, index, i32(sum), channel);
  if (!stays_integer(epilogue)) return store_output(epilogue, y, index, f32(sum), channel);
  const i64 biased = sum + from_float<i32>(bias_of(epilogue, channel));
  static_cast<i32*>(y)[index] =
      i32(greater(epilogue.activation == kRelu ? 0 : -kLargest - 1, lesser(biased, kLargest)));
}
#endif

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

  const u32 channel = group * product.columns + column;
  const u32 count = lesser(layout.channels_a_thread, product.columns - column);
  x += group * shape.image.group_pitch;
  Total sums[kManyChannels] = {};
  if (layout.channels_a_thread == 1) {
    sums[0] = Window<1>(x, w, shape, layout, row, channel, count).sums[0];
  } else {
    const Window<kManyChannels> window(x, w, shape, layout, row, channel, count);
    RC_UNROLL for (int i = 0; i < kManyChannels; ++i) sums[i] = window.sums[i];
  }
  const auto late = read_again(Parameters<Element, ConvShape>{x, w, y, shape, epilogue});
  RC_ROLLED for (u32 i = 0; i < count; ++i) {
    store_output(late.epilogue, late.y, output_offset(late.shape.output, row, channel + i), sums[0], channel + i);
    RC_UNROLL for (int next = 1; next < kManyChannels; ++next) {
      sums[next - 1] = sums[next];  // an index would need a stack
    }
  }
}

}  // namespace rc
