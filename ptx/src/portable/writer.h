// Writes a block's sums to y. They pass through shared memory, a band of rows at a time, so that stores are
// contiguous in either layout and the epilogue is one rolled loop.
#pragma once
#include "common/epilogue.h"
#include "portable/indexing.h"
#include "portable/tile.h"

namespace rc {

// The tile of the product that a block computes.
struct Place {
  u32 row, column, group;
};

template <class S, int Rows, int Columns> class TileWriter {
  static constexpr int kBand = 64, kWide = 4;
  static constexpr int kSkew = 4;  // spreads a fragment's rows over the banks, and keeps 16-byte alignment

  const Product& product;
  const Output& output;
  const Epilogue& epilogue;
  void* y;
  S* band;

 public:
  static constexpr int kBytes = greater(kBand * (Columns + kSkew), Columns * (kBand + kSkew)) * sizeof(S);

  RC_DEVICE TileWriter(const Product& product, const Output& output, const Epilogue& epilogue, void* y, u8* shared)
      : product(product), output(output), epilogue(epilogue), y(y), band(reinterpret_cast<S*>(shared)) {}

  template <class Core> RC_DEVICE void write(const Core& core, const Place& place) const {
    RC_ROLLED for (u32 first = 0; first < Rows && place.row + first < product.rows; first += kBand) {
      sync_block();
      if (output.along_rows) spread<1, kBand + kSkew>(core, first);
      else spread<Columns + kSkew, 1>(core, first);
      sync_block();
      if (output.wide) drain<kWide>(place.row + first, place);
      else drain<1>(place.row + first, place);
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

  template <int Width> RC_DEVICE void drain(u32 first_row, const Place& place) const {
    const bool along_rows = output.along_rows;
    RC_ROLLED for (u32 i = thread_index() * Width; i < kBand * Columns; i += kThreads * Width) {
      const u32 line = along_rows ? i / kBand : i / Columns;
      const u32 row = first_row + (along_rows ? i % kBand : line);
      const u32 column = place.column + (along_rows ? line : i % Columns);
      if (row >= product.rows || column >= product.columns) continue;
      const auto sums = *reinterpret_cast<const Pack<S, Width>*>(band + i + line * kSkew);
      const u32 channel = place.group * product.columns + column;
      store_outputs(epilogue, y, output_offset(output, row, channel), sums.at, channel, !along_rows);
    }
  }
};

}  // namespace rc
