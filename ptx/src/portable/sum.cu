// Finishes a split sum: adds its parts in a fixed order, and applies the epilogue.
#include "common/epilogue.h"
#include "common/overlap.h"
#include "portable/arguments.h"
#include "portable/block_sum.h"

namespace rc {

constexpr int kThreads = 256;
constexpr int kAtOnce = 4;  // loads in flight

// The threads of a lane take the parts in turn.
template <class S>
RC_DEVICE void add_parts(const S* parts, void* y, const PartsShape& shape, const Epilogue& epilogue) {
  u32 turn = thread_index();
  const u32 index = block_x() * shape.lanes.value + peel(turn, shape.lanes), turns = quotient(kThreads, shape.lanes);
  S sum[1] = {};
  RC_ROLLED for (u32 first = turn; first < shape.parts && index < shape.count; first += kAtOnce * turns) {
    S values[kAtOnce];
    RC_UNROLL for (int i = 0; i < kAtOnce; ++i) {
      values[i] = parts[u64(lesser(first + i * turns, shape.parts - 1)) * shape.pitch + index];
    }
    RC_UNROLL for (int i = 0; i < kAtOnce; ++i) sum[0] += first + i * turns < shape.parts ? values[i] : 0;
  }
  add_across_block<kThreads>(sum, shape.lanes.value);
  if (turn || index >= shape.count) return;

  u32 rest = index;
  const u32 inner = peel(rest, shape.inner);
  peel(rest, shape.pixels);
  store_output(epilogue, y, index, sum[0], peel(rest, shape.outer) * shape.inner.value + inner);
}

RC_KERNEL(kThreads, 4) RC_NAME(const void* parts, void* y, PartsShape shape, Epilogue epilogue) {
  await_earlier_work();
  if (shape.integers) add_parts(static_cast<const i32*>(parts), y, shape, epilogue);
  else add_parts(static_cast<const f32*>(parts), y, shape, epilogue);
}

}  // namespace rc
