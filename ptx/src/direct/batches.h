// A loop whose loads wait for memory together. Unrolling alone does not give that: each turn still ends in a branch.
#pragma once
#include "common/platform.h"

namespace rc {

// Calls `keep(index, load(index))` from `first` to `end` by `step`. A short batch loads the last index again.
template <int AtOnce, class Load, class Keep>
RC_DEVICE void in_batches(u32 first, u32 end, u32 step, Load load, Keep keep) {
  RC_ROLLED for (; first < end; first += AtOnce * step) {
    decltype(load(first)) loaded[AtOnce];
    RC_UNROLL for (int i = 0; i < AtOnce; ++i) loaded[i] = load(lesser(first + i * step, end - 1));
    RC_UNROLL for (int i = 0; i < AtOnce; ++i) {
      if (first + i * step >= end) break;
      keep(first + i * step, loaded[i]);
    }
  }
}

}  // namespace rc
