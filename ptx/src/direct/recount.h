// The slow, plain way to one output. Kernels that pad their weights with zeros use it where they find a NaN,
// since that may only be zero times a NaN or an infinity that the output does not depend on.
#pragma once
#include "direct/pitches.h"
#include "direct/results.h"

namespace rc {

struct Place {
  u32 sample;
  int depth;
  int row;
  int column;
};

RC_DEVICE u32 recount(const Shape& shape, const Epilogue& epilogue, const In* x, const In* w, Place at, int filter) {
  const int channels = shape.groups * shape.c;
  const int volume = shape.in_d * shape.in_h * shape.in_w, taps = shape.filter_d * shape.filter_h * shape.filter_w;
  x += i64(at.sample) * channels * volume;
  const WeightPitches pitches(shape);
  w += pitches.of_filter(shape, filter / shape.k, filter % shape.k);
  f32 sum = 0;
  RC_ROLLED for (int tap = 0; tap < taps; ++tap) {
    const int line = tap / shape.filter_w;
    const int depth = at.depth * shape.stride_d + line / shape.filter_h * shape.dilation_d - shape.pad_d;
    const int row = at.row * shape.stride_h + line % shape.filter_h * shape.dilation_h - shape.pad_h;
    const int column = at.column * shape.stride_w + tap % shape.filter_w * shape.dilation_w - shape.pad_w;
    if (!within(depth, shape.in_d) || !within(row, shape.in_h) || !within(column, shape.in_w)) continue;
    const int pixel = (depth * shape.in_h + row) * shape.in_w + column;
    RC_ROLLED for (int own = 0; own < shape.c; ++own) {
      const int channel = filter / shape.k * shape.c + own;
      const In value = x[CHANNELS_LAST ? pixel * channels + channel : channel * volume + pixel];
      sum = multiply_add(to_float(value), to_float(w[tap * pitches.tap + own * pitches.channel]), sum);
    }
  }
  return epilogue.plain ? plain_result(sum) : result_of(epilogue, sum, filter, affine_of(epilogue, filter));
}

}  // namespace rc
