// The weight gradient by its definition, for few channels and for depthwise. A thread has one filter, one channel and a
// few taps along W, and walks its share of one part's pixels. It writes parts of a split sum. Built with RC_TYPE.
#include "portable/block_sum.h"
#include "portable/gradients/arguments.h"
#include "portable/indexing.h"

namespace rc {

using Element = RC_TYPE;
constexpr int kThreads = 256;
constexpr int kTaps = 4;  // rawconv/kernels/portable/gradients/weights.py has the same number

RC_KERNEL(kThreads, 2) RC_NAME(const Element* x, const Element* y, f32* parts, PairsShape shape) {
  // Find the pair, the taps and the part.
  const Image& image = shape.image;
  u32 part = block_x(), turn = thread_index();
  const u32 first_tap = peel(part, shape.tap_runs) * kTaps;
  const u32 tap_h = peel(part, image.h.taps), tap_d = peel(part, image.d.taps);
  const u32 pair = peel(part, shape.pair_tiles) * shape.lanes.value + peel(turn, shape.lanes);
  u32 filter = lesser(pair, shape.pairs - 1);
  const u32 channel = peel(filter, shape.channels);
  const u32 d = tap_d * image.d.dilation, h = tap_h * image.h.dilation;
  x += quotient(filter, shape.filters) * image.group_pitch + channel * shape.x_channel_pitch;
  y += filter * shape.y.row_pitch;
  const i64 line = d * image.d.pitch + h * image.h.pitch;
  const u32 taps = lesser<u32>(kTaps, image.w.taps.value - first_tap);
  parts += u64(part) * shape.split.pitch + filter * shape.w_filter_pitch + channel * shape.w_channel_pitch;
  parts += ((tap_d * image.h.taps.value + tap_h) * image.w.taps.value + first_tap) * shape.w_tap_pitch;

  // Sum over the pixels. An absent input is read from x's start and dropped, so that no branch parts the loads.
  f32 sums[kTaps] = {};
  const u32 first = part * shape.split.tiles, stop = lesser(first + shape.split.tiles, shape.pixels);
  RC_ROLLED for (u32 pixel = first + turn; pixel < stop; pixel += quotient(kThreads, shape.lanes)) {
    const Corner corner = corner_of(image, output_position(image, pixel));
    const bool line_inside = corner.d + d < image.d.size && corner.h + h < image.h.size;
    const f32 gradient = to_float(y[filter_offset(shape.y, pixel)]);
    RC_UNROLL for (u32 i = 0; i < kTaps; ++i) {
      const u32 w = (first_tap + lesser(i, taps - 1)) * image.w.dilation;
      const bool inside = line_inside && corner.w + w < image.w.size;
      const f32 value = to_float(x[inside ? corner.offset + line + w * image.w.pitch : 0]);
      sums[i] = multiply_add(inside ? value : 0.0f, gradient, sums[i]);
    }
  }

  add_across_block<kThreads>(sums, shape.lanes.value);
  if (turn || pair >= shape.pairs) return;
  RC_UNROLL for (u32 i = 0; i < kTaps; ++i) {
    if (i < taps) parts[i * shape.w_tap_pitch] = sums[i];
  }
}

}  // namespace rc
