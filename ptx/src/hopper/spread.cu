// Lays out a channels-first data gradient whose windows do not overlap. A product has already given each tap of each
// window, in planes of y's size; pixels that no window covers are zero. A thread writes 16 bytes of x.
#include "common/divisor.h"
#include "hopper/arguments.h"
#include "hopper/instructions/sync.cuh"

using namespace rc;

constexpr int kThreads = 256, kElements = 8;

// Whether a window covers the position along an axis. If so, `offset` moves on to its tap and its window.
RC_DEVICE bool reach(u32 position, const SpreadAxis& axis, u32& offset) {
  u32 window = position + axis.pad;
  const u32 tap = peel(window, axis.stride);
  offset += tap * axis.tap_pitch + window * axis.window_pitch;
  return tap < axis.taps && window < axis.windows;
}

struct Row {
  u32 offset = 0;
  bool covered;

  RC_DEVICE Row(u32 row, const SpreadShape& shape) : covered(row < shape.rows) {
    RC_UNROLL for (int i = 1; i < 3; ++i) covered &= reach(peel(row, shape.axis[i].size), shape.axis[i], offset);
    offset += row * shape.channel_pitch;
  }
};

// The host sees to it that a row has at least kElements, so those of a thread lie in two rows at most.
RC_KERNEL(kThreads, 8) hopper_spread(const u16* taps, u16* x, const __grid_constant__ SpreadShape shape) {
  const u32 first = (blockIdx.x * kThreads + threadIdx.x) * kElements, width = shape.axis[0].size.value;
  u32 row = first;
  const u32 column = peel(row, shape.axis[0].size);
  const Row own(row, shape), next(row + 1, shape);
  griddepcontrol_wait();

  Pack<u16, kElements> values;
  RC_UNROLL for (int i = 0; i < kElements; ++i) {
    const bool wraps = column + i >= width;
    u32 offset = wraps ? next.offset : own.offset;
    const bool covered =
        reach(column + i - (wraps ? width : 0), shape.axis[0], offset) & (wraps ? next.covered : own.covered);
    values.at[i] = covered ? taps[offset] : 0;
  }
  const int left = shape.rows * width - first;
  if (left >= kElements) return __stwb(reinterpret_cast<uint4*>(x + first), bit_cast<uint4>(values));
  RC_UNROLL for (int i = 0; i < kElements - 1; ++i) {
    if (i < left) x[first + i] = values.at[i];
  }
}
