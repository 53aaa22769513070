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

static_assert(kRows % kFragment == 0 && kColumns % kFragment == 0, "a tile is whole fragments");
static_assert(2 * kDepth <= kThreads, "each operand's columns are worked out by threads of their own");
static_assert(kStages >= 2, "one stage is loaded while another is multiplied");
static_assert(!RC_TF32 || same<Element, f32>, "tf32 is a way to multiply fp32 values");

// Blocks that share their input are neighbours, so that it is read from the cache.
RC_DEVICE Place place_of_block(const Product& product, u32 block = block_x()) {
  const u32 column_tile = peel(block, product.column_tiles), group = peel(block, product.groups);
  const u32 part = peel(block, product.split.parts);
  return {block * kRows, column_tile * kColumns, group, part};
}

// How the input and the weights are loaded.
template <u32 X, u32 W> struct Patterns {};

// Columns are costly to work out, so kDepth threads do it for all, ahead of time, into one of two lists in shared
// memory. A list of every Spacing-th Column lasts for that many tiles.
template <class Operand, int Spacing, u32 FirstThread> struct ColumnLists {
  using Column = typename Operand::Column;
  Column (&lists)[2][kDepth];

  RC_DEVICE void prepare(Operand& operand, u32 first_depth, u32 tile, u32 tiles) const {
    const u32 entry = thread_index() - FirstThread;
    if (tile % Spacing == 0 && tile < tiles && entry < kDepth) {
      lists[tile / Spacing % 2][entry] = operand.column(first_depth + tile * kDepth + entry * Spacing);
    }
  }

  RC_DEVICE const Column* of(u32 tile) const { return lists[tile / Spacing % 2] + tile % Spacing * (kDepth / Spacing); }
};

template <class Operand> RC_DEVICE auto& column_memory() {
  RC_SHARED typename Operand::Column lists[2][kDepth];
  return lists;
}

template <class Input, class Filters = Weights<Element>> class TileProduct {
  Input& input;
  Filters& weights;
  TileLoader<Input, kRows> x_loader;
  TileLoader<Filters, kColumns> w_loader;
  Core<Element, RC_TF32, kRows, kColumns> core;
  u8* const shared = tile_memory<greater(kStages* kStageBytes, TileWriter<Element, kRows, kColumns>::kBytes)>();
  const u32 first_depth;
  const u32 tiles;  // at least one, if only of zeros

 public:
  RC_DEVICE TileProduct(Input& input, const Access& access, Filters& weights, const Product& product,
                        const Place& place)
      : input(input),
        weights(weights),
        x_loader(input, access, place.row, product.rows),
        w_loader(weights, weights.filter.access, place.column, product.columns),
        first_depth(place.part * product.split.tiles * kDepth),
        tiles(first_depth < product.depth
                  ? lesser(product.split.tiles, (product.depth - first_depth + kDepth - 1) / kDepth)
                  : 1) {}

  // Each of the usual patterns has its own copy of the loop, with no choices in it. One more takes all the others.
  template <u32 X, u32 W, class... Others> RC_DEVICE void sum(Patterns<X, W>, Others... others) {
    if (kHasOwnLoop<X> && x_loader.template has<kAny>(X) && w_loader.template has<kAny>(W)) loop<X, W>();
    else sum(others...);
  }

  RC_DEVICE void sum() { loop<kAny, kAny>(); }

  template <class Where>
  RC_DEVICE void write(const Product& product, const Where& output, const Epilogue& epilogue, void* y,
                       const Place& place) const {
    y = static_cast<Sum<Element>*>(y) + u64(place.part) * product.split.pitch;
    TileWriter<Element, kRows, kColumns, Where>(product, output, epilogue, y, shared).write(core, place);
  }

 private:
  // Where copies are asynchronous the choices cost little beside a gather, and fp32's loop is long enough to hide them.
  template <u32 X>
  static constexpr bool kHasOwnLoop = !kCopiesAsync || (X == kChunks && MatrixInstruction<Element, RC_TF32>::kExists);

  RC_DEVICE void multiply(const u8* stage) { core.multiply(stage, stage + kRows * kRowBytes); }

  // Turn t loads tile t and multiplies tile t - (kStages - 1), whose stage is the next to be overwritten.
  template <u32 X, u32 W> RC_DEVICE void loop() {
    const ColumnLists<Input, decltype(x_loader)::template kSpacing<X>, 0> x_columns = {column_memory<Input>()};
    const ColumnLists<Filters, decltype(w_loader)::template kSpacing<W>, kThreads - kDepth> w_columns = {
        column_memory<Filters>()};
    const auto prepare = [&](u32 tile) {
      x_columns.prepare(input, first_depth, tile, tiles);
      w_columns.prepare(weights, first_depth, tile, tiles);
    };
    prepare(0);
    u32 stage = 0;
    RC_ROLLED for (u32 turn = 0; turn < (kCopiesAsync ? tiles + kStages - 1 : tiles); ++turn) {
      // Wait for the oldest stage, and for every warp to have left the one before it.
      await_copies<kStages - 2>();
      sync_block();
      u8* const x_to = shared + stage * kStageBytes;
      u8* const w_to = x_to + kRows * kRowBytes;
      stage = stage + 1 == kStages ? 0 : stage + 1;
      if constexpr (kCopiesAsync) {  // cp.async fills the free stage during the multiplication
        if (turn < tiles) {
          w_loader.template load<W>(weights, turn, w_columns.of(turn), w_to);
          x_loader.template load<X>(input, turn, x_columns.of(turn), x_to);
        }
        commit_copies();
        prepare(turn + 1);
        if (turn >= kStages - 1) multiply(shared + stage * kStageBytes);
      } else {  // the loads travel to registers during the multiplication
        prepare(turn + 1);
        const auto x_staged = x_loader.template fetch<X>(input, turn, x_columns.of(turn));
        const auto w_staged = w_loader.template fetch<W>(weights, turn, w_columns.of(turn));
        if (turn) multiply(shared + stage * kStageBytes);
        x_loader.template deposit<X>(x_staged, x_to);
        w_loader.template deposit<W>(w_staged, w_to);
      }
    }
    if constexpr (!kCopiesAsync) {  // that loop ends with its last load, and leaves one tile
      sync_block();
      multiply(shared + (tiles - 1) % kStages * kStageBytes);
    }
  }
};

template <class Input, class Shape, class... Usual>
RC_DEVICE void multiply_tile(Input& input, const Access& access, const Parameters<Element, Shape>& parameters,
                             const Place& place, Usual... usual) {
  // Aim the loaders, sum over the depth, then run the epilogue.
  const Product& product = parameters.shape.product;
  const Filter& filter = parameters.shape.filter;
  Weights<Element> weights = {
      {}, parameters.w + place.group * product.columns * filter.row_pitch, filter, product.depth};
  TileProduct<Input> tile(input, access, weights, product, place);
  tile.sum(usual...);
  const auto late = read_again(parameters);
  tile.write(late.shape.product, late.shape.output, late.epilogue, late.y, place_of_block(late.shape.product));
}

}  // namespace rc
