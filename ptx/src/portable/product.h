// The main loop of every tiled kernel: one block's tile of (an input operand) x (the weights).
//
// Built with RC_TYPE (the element), RC_TF32, and RC_ROWS x RC_COLUMNS (the tile).
#pragma once
#include "common/platform.h"
#if !RC_AMD
#include "portable/nvidia.h"
#endif
#include "portable/cores.h"
#include "portable/loader.h"
#include "portable/writer.h"

namespace rc {

using Element = RC_TYPE;
constexpr int kRows = RC_ROWS, kColumns = RC_COLUMNS, kDepth = kTileDepth<Element>;
constexpr int kStageBytes = (kRows + kColumns) * kRowBytes;

// Blocks that share their input are neighbours, so that it is read from the cache.
RC_DEVICE Place place_of_block(const Product& product) {
  u32 block = block_x();
  const u32 column_tile = peel(block, product.column_tiles), group = peel(block, product.groups);
  return {block * kRows, column_tile * kColumns, group};
}

// Columns are costly to work out, so a few threads do it for all, one tile ahead, through shared memory.
// `input.column(k)` is called by thread k % kDepth, once for each tile, in order.
template <class Input, class Shape>
RC_DEVICE void multiply_tile(Input& input, const Access& input_access, const Element* w, void* y, const Shape& shape,
                             const Epilogue& epilogue, const Place& place) {
  using Writer = TileWriter<Sum<Element>, kRows, kColumns>;
  RC_SHARED typename Input::Column x_columns[2][kDepth];
  RC_SHARED typename Weights<Element>::Column w_columns[2][kDepth];
  u8* const shared = tile_memory<greater(kStages * kStageBytes, Writer::kBytes)>();

  const Product& product = shape.product;
  const u32 tiles = (product.depth + kDepth - 1) / kDepth, thread = thread_index();
  const Weights<Element> weights = {{}, w + place.group * product.columns * shape.filter.row_pitch, shape.filter, product.depth};
  TileLoader<Input, kRows> x_loader(input, input_access, place.row, product.rows);
  TileLoader<Weights<Element>, kColumns> w_loader(weights, shape.filter.access, place.column, product.columns);
  Core<Element, RC_TF32, kRows, kColumns> core;

  const auto describe = [&](u32 tile) {
    const u32 k = thread % kDepth;
    if (thread < kDepth) x_columns[tile % 2][k] = input.column(tile * kDepth + k);
    if (thread >= kThreads - kDepth) w_columns[tile % 2][k] = weights.column(tile * kDepth + k);
  };
  describe(0);
  // Turn t loads tile t and multiplies tile t - (kStages - 1), whose stage is the next to be overwritten.
  u32 stage = 0;
  RC_ROLLED for (u32 turn = 0; turn < tiles + kStages - 1; ++turn) {
    await_copies<kStages - 2>();
    sync_block();
    u8* const x_to = shared + stage * kStageBytes;
    u8* const w_to = x_to + kRows * kRowBytes;
    stage = stage + 1 == kStages ? 0 : stage + 1;
    const u8* const ready = shared + stage * kStageBytes;
    const bool loads = turn < tiles, multiplies = turn >= kStages - 1;

    if constexpr (kCopiesAsync) {
      if (loads) {
        w_loader.load(weights, turn, w_columns[turn % 2], w_to);
        x_loader.load(input, turn, x_columns[turn % 2], x_to);
      }
      commit_copies();
      if (turn + 1 < tiles) describe(turn + 1);
      if (multiplies) core.multiply(ready, ready + kRows * kRowBytes);
    } else {  // the loads travel to registers during the multiplication
      typename decltype(x_loader)::Staged x_staged = {};
      typename decltype(w_loader)::Staged w_staged = {};
      if (turn + 1 < tiles) describe(turn + 1);
      if (loads) {
        w_staged = w_loader.fetch(weights, turn, w_columns[turn % 2]);
        x_staged = x_loader.fetch(input, turn, x_columns[turn % 2]);
      }
      if (multiplies) core.multiply(ready, ready + kRows * kRowBytes);
      if (loads) {
        w_loader.deposit(w_staged, w_to);
        x_loader.deposit(x_staged, x_to);
      }
    }
  }
  Writer(product, shape.output, epilogue, y, shared).write(core, place);
}

}  // namespace rc
