// The weight gradient, with each pixel of x brought into shared memory once for all of a layer's taps.
//
// A step is a rectangle of y and the patch of x under it. x is wgmma's A operand, from registers: each lane points
// `ldmatrix` at 8 channels of the pixel that its tap reads, so any stride or dilation costs the same, and few channels
// still fill the 64 rows. A tile is GROUPS * BLOCKS * 8 such (tap, chunk) units by TILE_K filters.
//
// The host defines ROW and Y_ROW (the bytes of channels in a box of each), MOST_STAGES, HEADER_BYTES, LOADERS (the
// warpgroups that load) and LOADER_REGISTERS. With LOADS, they transpose channels-first operands; else TMA loads both.
#define TRANSPOSE_B 1
#include "hopper/instructions/tma.cuh"
#include "hopper/rectangle.cuh"
#include "hopper/roles.cuh"
#include "hopper/weight_gradient/items.cuh"

using namespace rc;

static_assert(!kWide, "both operands are read transposed, which only 16-bit ones can be");
using Team = Roles<GROUPS, LOADERS, LOADER_REGISTERS>;

constexpr int kBlockUnits = kBlockPixels / kChunkElements, kTileUnits = GROUPS * BLOCKS * kBlockUnits;
constexpr int kBoxChunks = ROW / kChunk, kBoxChannels = ROW / sizeof(Input);
constexpr int kBoxFilters = Y_ROW / sizeof(Input), kYBoxes = TILE_K / kBoxFilters;
// A turn of the main loop has two halves: while one's wgmmas run, the other's fragments are loaded.
constexpr int kHalfSlices = BLOCKS == 1 ? 2 : 1, kTurnPixels = 2 * kHalfSlices * kSlicePixels;

struct Shared {
  u32 zeros = shared_base(), stages = zeros + HEADER_BYTES;  // a stage is y's boxes, then x's
  Mbarrier full{zeros + kChunk}, empty = full[MOST_STAGES];
};

static_assert(kChunk + 2 * MOST_STAGES * kMbarrierBytes <= HEADER_BYTES, "the mbarriers must fit");
static_assert(TILE_K % kBoxFilters == 0, "a tile's filters are whole boxes");
static_assert(kTurnPixels == TURN_PIXELS, "the host rounds a step's pixels to whole turns");
static_assert(!kTransposes || ROW >= 32, "odd planes are transposed 16 channels at a time");

// What a tile's rows stand for.
struct Rows {
  u32 first_unit, channel, layer;

  RC_DEVICE Rows(u32 tile, const PatchGradientShape& shape) {
    first_unit = peel(tile, shape.tap_tiles) * kTileUnits;
    channel = peel(tile, shape.channel_tiles) * shape.tile_chunks.value * kChunkElements;
    layer = tile;
  }

  // The tap within the layer, which may be past the last, of the first or second unit that this warp has in a block.
  RC_DEVICE u32 tap_of(int block, int second, u32& chunk, const PatchGradientShape& shape) const {
    const int warp = threadIdx.x / kWarp;
    u32 unit = first_unit + (warp / kGroupWarps * BLOCKS + block) * kBlockUnits + warp % kGroupWarps * 2 + second;
    chunk = peel(unit, shape.tile_chunks);
    return unit;
  }
};

// The corner of a step's rectangle of y.
RC_DEVICE Window y_window(u32 step, const PatchGradientShape& shape) {
  const int column = peel(step, shape.steps_across) * shape.columns.value;
  const int row = peel(step, shape.steps_down) * shape.rows, layer = peel(step, shape.axis[2].outputs);
  return {{column, row, layer}, int(step)};
}

// By one thread with TMA, else by every loading warp.
RC_DEVICE void produce(const Shared& shared, const TensorMap& x_map, const TensorMap& y_map,
                       const PatchGradientShape& shape, const SumTarget& target, int warp) {
  const Axis* axis = shape.axis;
  BatchLoader loader(warp, LOADERS * kGroupWarps);
  Cursor cursor;
  for (int index = blockIdx.x; index < shape.division.items; index += gridDim.x) {
    const Item item(index, shape.division);
    const Rows rows(item.row_tile, shape);
    const int channel = item.group * target.channels + rows.channel, filter = item.group * target.filters + item.filter;
    RC_ROLLED for (int step = item.first_step; step < item.first_step + item.steps;
                   ++step, cursor.advance(shape.stages)) {
      const Window y = y_window(step, shape);
      Window x = y;
      RC_UNROLL for (int i = 0; i < 3; ++i) x.corner[i] = y.corner[i] * axis[i].stride - axis[i].pad;
      x.corner[2] += rows.layer * axis[2].dilation.value;
      const u32 y_boxes = shared.stages + cursor.slot * shape.stage_bytes,
                x_boxes = y_boxes + kYBoxes * shape.y_box_bytes;
      const Mbarrier full = shared.full[cursor.slot], empty = shared.empty[cursor.slot];
      const int columns = shape.columns.value;
      if constexpr (kTransposes) {
        RC_ROLLED for (int box = 0; box < kYBoxes; ++box) {
          const Rectangle part{shape.y_planar,
                               {int(axis[0].outputs.value), int(axis[1].outputs.value), int(axis[2].outputs.value)},
                               y,
                               shape.rows,
                               columns,
                               columns,
                               filter + box * kBoxFilters,
                               y_boxes + box * shape.y_box_bytes};
          loader.fill<RectangleColumn<Y_ROW>>(part, shape.y_planar.batches, empty, cursor.parity, full);
        }
        RC_ROLLED for (int box = 0; box < shape.x_boxes; ++box) {
          const Rectangle part{shape.x_planar,
                               {axis[0].inputs, axis[1].inputs, axis[2].inputs},
                               x,
                               shape.patch_rows,
                               shape.patch_columns,
                               shape.patch_columns,
                               channel + box * kBoxChannels,
                               x_boxes + box * shape.x_box_bytes};
          loader.fill<RectangleColumn<ROW, false>>(part, shape.x_planar.batches, empty, cursor.parity, full);
        }
      } else {
        const int y_bytes = shape.rows * columns * TILE_K * sizeof(Input);
        empty.wait(cursor.parity ^ 1);
        full.arrive_expect_tx(y_bytes + shape.x_boxes * shape.patch_rows * shape.patch_columns * ROW);
        RC_UNROLL for (int box = 0; box < kYBoxes; ++box) {
          tma_load(y_boxes + box * shape.y_box_bytes, y_map, full, filter + box * kBoxFilters, y.corner, y.image);
        }
        RC_ROLLED for (int box = 0; box < shape.x_boxes; ++box) {
          tma_load(x_boxes + box * shape.x_box_bytes, x_map, full, channel + box * kBoxChannels, x.corner, x.image);
        }
      }
    }
  }
}

// Where a pixel of the rectangle finds its window. Working it out for each slice would take longer than the wgmmas, so
// a table after the stages holds it, for a turn more than a step has.
struct alignas(8) Corner {
  u32 bytes;     // from the start of the patch
  u32 position;  // the row, above the column's 16 bits
};

RC_DEVICE u32 corner_table(const Shared& shared, const PatchGradientShape& shape) {
  return shared.stages + shape.stages * shape.stage_bytes;
}

RC_DEVICE void fill_corner_table(const Shared& shared, const PatchGradientShape& shape) {
  RC_ROLLED for (u32 pixel = threadIdx.x; pixel < (shape.turns + 1) * kTurnPixels; pixel += Team::kThreads) {
    u32 row = pixel;
    const u32 column = peel(row, shape.columns);
    const u32 place = row * shape.axis[1].stride * shape.patch_columns + column * shape.axis[0].stride;
    shared_at<Corner>(corner_table(shared, shape) + pixel * sizeof(Corner)) = {place * ROW, row << 16 | column};
  }
}

class Multiplier {
 public:
  RC_DEVICE Multiplier(const Shared& shared, const PatchGradientShape& shape, const Rows& rows)
      : shared_(shared), shape_(shape) {
    const Axis &across = shape.axis[0], &down = shape.axis[1];
    RC_UNROLL for (int block = 0; block < BLOCKS; ++block) {
      u32 chunk, tap = rows.tap_of(block, lane_index() / 8 % 2, chunk, shape);
      const u32 column = peel(tap, across.taps), row = lesser(tap, down.taps.value - 1);
      const u32 pixel = row * down.dilation.value * shape.patch_columns + column * across.dilation.value;
      offsets_[block] = kYBoxes * shape.y_box_bytes + chunk / kBoxChunks * shape.x_box_bytes + pixel * ROW +
                        chunk % kBoxChunks * kChunk;
    }
  }

  RC_DEVICE void sum_step(Sums (&sums)[BLOCKS], u32 stage, const Window& y, u32 add) {
    const u32 columns = lesser<u32>(shape_.columns.value, shape_.axis[0].outputs.value - y.corner[0]);
    const u32 rows = lesser<u32>(shape_.rows, shape_.axis[1].outputs.value - y.corner[1]);
    u64 y_slices = matrix_descriptor<Y_ROW>(stage, 8 * Y_ROW, shape_.y_box_bytes);
    const u32 last = (rows - 1) << 16 | (columns - 1);
    u32 entry = corner_table(shared_, shape_) + (lane_index() % 8 + lane_index() / 16 * 8) * sizeof(Corner);
    Corner corners[kHalfSlices];
    const auto read_corners = [&] {
      RC_UNROLL for (Corner& corner : corners) {
        corner = shared_at<Corner>(entry);
        entry += kSlicePixels * sizeof(Corner);
      }
    };
    read_corners();
    u32 fragments[2][kHalfSlices][BLOCKS][4];
    RC_ROLLED for (int turn = 0; turn < shape_.turns; ++turn) {
      RC_UNROLL for (auto& half : fragments) {
        RC_UNROLL for (int slice = 0; slice < kHalfSlices; ++slice) load(half[slice], stage, corners[slice], last);
        read_corners();
        wgmma_fence();
        RC_UNROLL for (int slice = 0; slice < kHalfSlices;
                       ++slice, y_slices += kSlicePixels * Y_ROW / kChunk, add = 1) {
          RC_UNROLL for (int block = 0; block < BLOCKS; ++block) wgmma(sums[block], half[slice][block], y_slices, add);
        }
        wgmma_commit_group();
        wgmma_wait_group<1>();
      }
    }
    wgmma_wait_group<0>();
  }

 private:
  // A pixel that y lacks meets zeros, not x, whose infinities it would otherwise turn into NaN.
  RC_DEVICE void load(u32 (&fragments)[BLOCKS][4], u32 stage, Corner corner, u32 last) const {
    constexpr u32 kBorrows = 0x80008000;
    const bool inside = !((last - corner.position) & kBorrows);
    RC_UNROLL for (int block = 0; block < BLOCKS; ++block) {
      ldmatrix_trans(fragments[block], inside ? swizzled<ROW>(stage + corner.bytes + offsets_[block]) : shared_.zeros);
    }
  }

  const Shared& shared_;
  const PatchGradientShape& shape_;
  u32 offsets_[BLOCKS];
};

RC_DEVICE void store_tile(const Sums (&sums)[BLOCKS], const Item& item, const PatchGradientShape& shape,
                          const SumTarget& target) {
  const Rows rows(item.row_tile, shape);
  const u32 layer_taps = shape.axis[0].taps.value * shape.axis[1].taps.value;
  RowOffsets offsets;
  RC_UNROLL for (int block = 0; block < BLOCKS; ++block) {
    RC_UNROLL for (int second = 0; second < 2; ++second) {
      u32 chunk;
      const u32 tap = rows.tap_of(block, second, chunk, shape), place = chunk * kChunkElements + lane_index() / 4;
      const u32 channel =
          rows.channel + (kTransposes && is_odd(shape.x_planar.plane.value) ? interleaved(place) : place);
      offsets[block][second] = row_offset(target, rows.layer * layer_taps + tap, channel, tap < layer_taps);
    }
  }
  if (kTransposes || target.is_fp32)
    store_floats(sums, target, item, offsets, kTransposes && is_odd(shape.y_planar.plane.value));
  else store_halves(sums, target, item, offsets);
}

RC_DEVICE void consume(const Shared& shared, const PatchGradientShape& shape, const SumTarget& target) {
  Sums sums[BLOCKS] = {};  // ptxas 12 serialises wgmma over sums that start undefined.
  Cursor cursor;
  for (int index = blockIdx.x; index < shape.division.items; index += gridDim.x) {
    const Item item(index, shape.division);
    Multiplier multiplier(shared, shape, Rows(item.row_tile, shape));
    RC_ROLLED for (int step = 0; step < item.steps; ++step, cursor.advance(shape.stages)) {
      const Window y = y_window(item.first_step + step, shape);
      shared.full[cursor.slot].wait(cursor.parity);
      multiplier.sum_step(sums, shared.stages + cursor.slot * shape.stage_bytes, y, step);
      shared.empty[cursor.slot].arrive_once_a_warp();
    }
    pin(sums);
    store_tile(sums, item, shape, target);
  }
}

// Nothing loads the pixels of y that round a rectangle up to whole turns.
RC_DEVICE void clear_tails(const Shared& shared, const PatchGradientShape& shape) {
  const u32 begin = shape.rows * shape.columns.value * Y_ROW, end = shape.turns * kTurnPixels * Y_ROW;
  RC_ROLLED for (int box = warp_index(); box < shape.stages * kYBoxes; box += Team::kThreads / kWarp) {
    const u32 start = shared.stages + box / kYBoxes * shape.stage_bytes + box % kYBoxes * shape.y_box_bytes;
    RC_ROLLED for (u32 place = begin + lane_index() * kChunk; place < end; place += kWarp * kChunk) {
      shared_at<uint4>(start + place) = {};
    }
  }
  fence_proxy_async();
}

RC_KERNEL(Team::kThreads, 1)
hopper_weights_patch(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap y,
                     const __grid_constant__ PatchGradientShape shape, const __grid_constant__ SumTarget target) {
  // Set up, while the kernel before this one may still run.
  const Shared shared;
  const int loader = warp_index() - GROUPS * kGroupWarps;
  if (threadIdx.x < shape.stages) {
    const int batches = shape.x_boxes * shape.x_planar.batches + kYBoxes * shape.y_planar.batches;
    shared.full[threadIdx.x].init(kTransposes ? batches : 1);
    shared.empty[threadIdx.x].init(GROUPS * kGroupWarps);
    fence_mbarrier_init();
  }
  if (threadIdx.x == 0) shared_at<uint4>(shared.zeros) = {};
  if (!kTransposes && threadIdx.x == GROUPS * kWarpgroup) prefetch_tensormap(x), prefetch_tensormap(y);
  clear_tails(shared, shape);
  fill_corner_table(shared, shape);
  __syncthreads();
  griddepcontrol_wait();

  if (loader >= 0) {  // Producers: TMA, or loads that transpose.
    Team::become_producer();
    if (kTransposes || threadIdx.x == GROUPS * kWarpgroup) produce(shared, x, y, shape, target, loader);
  } else {  // Consumers: ldmatrix and wgmma, then the stores.
    Team::become_consumer();
    consume(shared, shape, target);
  }
}
