// Writes a block's sums to y. They pass through shared memory, a band of rows at a time, so that stores are
// contiguous in either layout and the epilogue is one rolled loop.
#pragma once
#include "common/epilogue.h"
#include "portable/indexing.h"
#include "portable/tile.h"

namespace rc {

// The tile of the product that a block computes.
struct Place {
  u32 row, column, group, part;
};

// `Where` is an Output, or another type with its two flags and an output_offset.
template <class T, int Rows, int Columns, class Where = Output> class TileWriter {
  using S = Sum<T>;
  static constexpr u32 kUsualType = same<T, f16> ? kF16 : same<T, bf16> ? kBf16 : same<T, f32> ? kF32 : kI32;
  static constexpr int kBand = lesser(Rows, kMostBandRows), kWide = 4;
  static constexpr int kSkew = 4;  // spreads a fragment's rows over the banks, and keeps 16-byte alignment

  static_assert(Rows % kBand == 0, "a tile is whole bands");
  static_assert(!(kBand & (kBand - 1)) && !(Columns & (Columns - 1)), "a thread finds its place in a line by a mask");

  const Product& product;
  const Where& output;
  const Epilogue& epilogue;
  void* y;
  S* band;

 public:
  static constexpr int kBytes = greater(kBand * (Columns + kSkew), Columns*(kBand + kSkew)) * sizeof(S);

  RC_DEVICE TileWriter(const Product& product, const Where& output, const Epilogue& epilogue, void* y, u8* shared)
      : product(product), output(output), epilogue(epilogue), y(y), band(reinterpret_cast<S*>(shared)) {}

  template <class Core> RC_DEVICE void write(const Core& core, const Place& place) const {
    RC_ROLLED for (u32 first = 0; first < Rows && place.row + first < product.rows; first += kBand) {
      sync_block();
      if (output.along_rows) spread<1, kBand + kSkew>(core, first);
      else spread<Columns + kSkew, 1>(core, first);
      sync_block();
      if (!output.wide) {
        drain<1>(epilogue, output.along_rows, place.row + first, place);
      } else if (epilogue.out_type != kUsualType || epilogue.activation > kRelu) {
        drain<kWide>(epilogue, output.along_rows, place.row + first, place);
      } else {  // the usual case has loops of its own, from which the compiler drops the other choices
        Epilogue usual = epilogue;
        usual.activation = epilogue.activation ? kRelu : kIdentity;
        usual.out_type = kUsualType;
        if (output.along_rows) drain<kWide>(usual, true, place.row + first, place);
        else drain<kWide>(usual, false, place.row + first, place);
      }
    }
  }

 private:
  template <int RowPitch, int ColumnPitch, class Core> RC_DEVICE void spread(const Core& core, u32 first) const {
    RC_UNROLL for (int i = 0; i < Core::kDown; ++i) {
      const u32 row = i * Core::kRowStep;
      if (row / kBand * kBand != first) continue;
      RC_UNROLL for (int j = 0; j < Core::kAcross; ++j) {
        RC_UNROLL for (int e = 0; e < Core::kSums; ++e) {
          S* own = band + Core::row_of(e) * RowPitch + Core::column_of(0, e) * ColumnPitch;
          own[row % kBand * RowPitch + j * (Columns / Core::kAcross) * ColumnPitch] = core.sums[i][j][e];
        }
      }
    }
  }

  // The band is lines of contiguous outputs. A thread keeps its place along them, and takes every few lines.
  template <int Width>
  RC_DEVICE void drain(const Epilogue& chosen, bool along_rows, u32 first_row, const Place& place) const {
    const u32 length = along_rows ? kBand : Columns;
    const u32 step = along_rows ? kThreads * Width / kBand : kThreads * Width / Columns;
    const u32 along = thread_index() * Width & (length - 1);
    const u32 rows = lesser<u32>(kBand, product.rows - first_row);
    const u32 columns = lesser<u32>(Columns, product.columns - place.column);
    if (along >= (along_rows ? rows : columns)) return;
    const u32 first_channel = place.group * product.columns + place.column;
    u32 line = along_rows ? thread_index() * Width / kBand : thread_index() * Width / Columns;
    RC_ROLLED for (; line < (along_rows ? columns : rows); line += step) {
      const u32 row = first_row + (along_rows ? along : line), channel = first_channel + (along_rows ? line : along);
      const auto sums = *reinterpret_cast<const Pack<S, Width>*>(band + line * (length + kSkew) + along);
      store_outputs(chosen, y, output_offset(output, row, channel), sums.at, channel, !along_rows);
    }
  }
};

}  // namespace rc
