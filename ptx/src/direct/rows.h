// One row of a window in a channels-first plane, loaded LOAD aligned elements at a time.
#pragma once
#include "direct/stencil.h"

namespace rc {

// A row of the window is widened to whole loads, and then its ends are narrowed to whole words.
constexpr int kLead = (LOAD - PAD_W % LOAD) % LOAD;
constexpr int kLoads = (kLead + kWindowW + LOAD - 1) / LOAD;
constexpr int kLoadBytes = LOAD * sizeof(In), kLoadWords = words_in(kLoadBytes);

static_assert(!ANY_FILTER || LOAD == 1, "a tap may start anywhere");

using RowWords = u32[kLoads][kLoadWords];

// The bytes of one load that are worth reading: its first or last 4 or 8, or all of it.
struct Span {
  int offset;
  int bytes;
};

RC_DEVICE constexpr Span span_of(int load) {
  const int begin = greater(kLead - load * LOAD, 0) * sizeof(In);
  const int end = lesser(kLead + kWindowW - load * LOAD, LOAD) * sizeof(In);
  const int needed = lesser(end, kLoadBytes - begin);
  const int bytes = lesser(needed <= 4 ? 4 : needed <= 8 ? 8 : 16, kLoadBytes);
  return {end <= bytes ? 0 : kLoadBytes - bytes, bytes};
}

// `row` points at the first load, which is at `column` of the input.
template <bool FromShared>
RC_DEVICE void load_row(const Shape& shape, const In* row, int column, bool inside, RowWords& words) {
  RC_UNROLL for (int load = 0; load < kLoads; ++load) {
    if (is_padding(load * LOAD - kLead)) continue;
    const Span span = span_of(load);
    const char* source = reinterpret_cast<const char*>(row + load * LOAD * column_step(shape)) + span.offset;
    const bool wanted = inside && (WHOLE_ROW || within(column + load * LOAD * column_step(shape), shape.in_w));
    if constexpr (FromShared) {
      RC_UNROLL for (int i = 0; i < kLoadWords; ++i) words[load][i] = 0;
      if (wanted) load_bytes(words[load] + span.offset / 4, source, span.bytes);
    } else {
      load_global(words[load] + span.offset / 4, source, span.bytes, wanted);
    }
  }
}

}  // namespace rc
