// The gradient of a bias: y summed over all but its channels. It writes parts of a split sum.
#include "common/overlap.h"
#include "portable/block_sum.h"
#include "portable/gradients/arguments.h"

namespace rc {

constexpr int kThreads = 256;
constexpr int kMostWidth = 8;
constexpr int kAtOnce = 4;  // loads in flight

template <class T, int Width>
RC_DEVICE void add_rows(f32 (&sums)[kMostWidth], const void* y, const BiasShape& shape, u32 column, u32 first,
                        u32 stop) {
  const T* const top = static_cast<const T*>(y) + column * shape.column_pitch;
  const u32 step = quotient(kThreads, shape.lanes);
  RC_ROLLED for (; first < stop; first += kAtOnce * step) {
    Pack<T, Width> rows[kAtOnce];
    RC_UNROLL for (int i = 0; i < kAtOnce; ++i) {
      u32 run = lesser(first + i * step, stop - 1);
      const u32 within = peel(run, shape.run);
      rows[i] = *reinterpret_cast<const Pack<T, Width>*>(top + run * shape.run_pitch + u64(within) * Width);
    }
    RC_UNROLL for (int i = 0; i < kAtOnce; ++i) {
      RC_UNROLL for (int j = 0; j < Width; ++j) sums[j] += first + i * step < stop ? to_float(rows[i].at[j]) : 0.0f;
    }
  }
}

template <class T>
RC_DEVICE void add_rows(f32 (&sums)[kMostWidth], const void* y, const BiasShape& shape, u32 column, u32 first,
                        u32 stop) {
  if (shape.width == 1) add_rows<T, 1>(sums, y, shape, column, first, stop);
  else add_rows<T, 16 / sizeof(T)>(sums, y, shape, column, first, stop);
}

RC_KERNEL(kThreads, 3) RC_NAME(const void* y, f32* parts, BiasShape shape) {
  u32 part = block_x(), turn = thread_index();
  const u32 column = peel(part, shape.column_tiles) * shape.lanes.value + peel(turn, shape.lanes);
  const u32 first = part * shape.split.tiles + turn;
  const u32 stop = column < shape.columns ? lesser((part + 1) * shape.split.tiles, shape.rows) : 0;
  await_earlier_work();
  f32 sums[kMostWidth] = {};
  if (shape.type == kF16) add_rows<f16>(sums, y, shape, column, first, stop);
  else if (shape.type == kBf16) add_rows<bf16>(sums, y, shape, column, first, stop);
  else add_rows<f32>(sums, y, shape, column, first, stop);

  const u32 channels = shape.channels_last ? shape.width : 1;
  if (!shape.channels_last) {
    RC_UNROLL for (int i = 1; i < kMostWidth; ++i) sums[0] += sums[i];
  }
  add_across_block<kThreads>(sums, shape.lanes.value);
  if (turn || column >= shape.columns) return;
  RC_UNROLL for (u32 i = 0; i < kMostWidth; ++i) {
    if (i < channels) parts[u64(part) * shape.split.pitch + column * channels + i] = sums[i];
  }
}

}  // namespace rc
