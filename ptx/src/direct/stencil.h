// The window that one thread slides over its TILE_H x TILE_W outputs.
// BAND_H rows of the filter are unrolled: all of them, so that input rows are loaded once, or one, to save registers.
// WHOLE_ROW is the input's width if a tile spans it, so that taps in the padding are known and left out; else 0.
#pragma once
#include "direct/results.h"
#include "direct/sizes.h"
#include "direct/words.h"

namespace rc {

constexpr int kWindowH = (TILE_H - 1) * STRIDE_H + (BAND_H - 1) * DILATION_H + 1;
constexpr int kWindowW = (TILE_W - 1) * STRIDE_W + (FILTER_W - 1) * DILATION_W + 1;

// The row of the tile that the band's row `tap` feeds from the window's row `row`, or -1.
RC_DEVICE constexpr int fed_row(int row, int tap) {
  const int reach = row - tap * DILATION_H;
  return reach >= 0 && reach % STRIDE_H == 0 && reach / STRIDE_H < TILE_H ? reach / STRIDE_H : -1;
}

RC_DEVICE constexpr int window_column(int output, int tap) { return output * STRIDE_W + tap * DILATION_W; }

RC_DEVICE constexpr bool is_padding(int column) { return WHOLE_ROW && (column < PAD_W || column >= PAD_W + WHOLE_ROW); }

}  // namespace rc
