// The window that one thread slides over its TILE_H x TILE_W outputs.
// BAND_H rows of the filter are unrolled: all of them, so that input rows are loaded once, or one, to save registers.
// WHOLE_ROW is the input's width if a tile spans it, so that taps in the padding are known and left out; else 0.
// With ANY_FILTER the window is one tap of the tile, and the filter, strides and dilations all come at run time.
// PAD_W matters only to WHOLE_ROW, and to where a row's aligned loads begin.
#pragma once
#include "direct/results.h"
#include "direct/sizes.h"
#include "direct/words.h"

namespace rc {

constexpr int kWindowH = (TILE_H - 1) * STRIDE_H + (BAND_H - 1) * DILATION_H + 1;
constexpr int kWindowW = (TILE_W - 1) * STRIDE_W + (FILTER_W - 1) * DILATION_W + 1;

static_assert(!ANY_FILTER || (kWindowH == TILE_H && kWindowW == TILE_W && !WHOLE_ROW), "it has one tap");

RC_DEVICE int filter_width(const Shape& shape) { return ANY_FILTER ? shape.filter_w : FILTER_W; }

// How far apart the window's rows and columns lie in the input.
RC_DEVICE int row_step(const Shape& shape) { return ANY_FILTER ? shape.stride_h : 1; }
RC_DEVICE int column_step(const Shape& shape) { return ANY_FILTER ? shape.stride_w : 1; }

// The window's corner in the input, for the tile's corner and the band's first tap.
RC_DEVICE int window_top(const Shape& shape, int row, int tap) {
  return row * STRIDE_H * row_step(shape) + tap * (ANY_FILTER ? shape.dilation_h : DILATION_H) - shape.pad_h;
}

RC_DEVICE int window_left(const Shape& shape, int column, int tap) {
  return column * STRIDE_W * column_step(shape) + tap * shape.dilation_w - shape.pad_w;
}

// The row of the tile that the band's row `tap` feeds from the window's row `row`, or -1.
RC_DEVICE constexpr int fed_row(int row, int tap) {
  const int reach = row - tap * DILATION_H;
  return reach >= 0 && reach % STRIDE_H == 0 && reach / STRIDE_H < TILE_H ? reach / STRIDE_H : -1;
}

RC_DEVICE constexpr int window_column(int output, int tap) { return output * STRIDE_W + tap * DILATION_W; }

RC_DEVICE constexpr bool is_padding(int column) { return WHOLE_ROW && (column < PAD_W || column >= PAD_W + WHOLE_ROW); }

}  // namespace rc
