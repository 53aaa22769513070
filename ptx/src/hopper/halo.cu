// Implicit GEMM for stride 1 and weights that fit in shared memory, from either layout.
//
// A tile's input is loaded once with its halo and its padding, and a filter tap is just another start address for
// wgmma, so the inner loop has no other work. Each of the GROUPS warpgroups has its own tiles, ring and loaders.
// The host defines MOST_STAGES, and FIXED_BYTES: the shared memory that it leaves before the patches.
#include "hopper/epilogue/writer.cuh"
#include "hopper/rectangle.cuh"
#include "hopper/roles.cuh"
#include "hopper/weights.cuh"

using namespace rc;
using Team = ForwardRoles<GROUPS>;

constexpr int kMostStages = MOST_STAGES, kHeaderBytes = 1024;

static_assert(kHeaderBytes + GROUPS * kStagingBytes == FIXED_BYTES, "the host lays shared memory out otherwise");
static_assert((1 + 2 * kMostStages * GROUPS) * kMbarrierBytes <= kHeaderBytes, "the mbarriers must fit");
static_assert(GROUPS <= kGroupWarps, "one warp of the producing warpgroup serves each consumer");
static_assert(!kSplit, "split products need their pixels in registers");
static_assert(!kTransposes || GROUPS == Team::kLoadingGroups, "each warpgroup that multiplies has one that transposes");

// One warpgroup's view.
struct Shared {
  u32 staging = shared_base() + kHeaderBytes, patches, weights;
  Mbarrier weights_full{shared_base()}, full, empty;

  RC_DEVICE Shared(const HaloShape& shape, int group)
      : full(weights_full[1 + 2 * kMostStages * group]), empty(full[kMostStages]) {
    const u32 first_ring = staging + GROUPS * kStagingBytes, ring_bytes = shape.stages * shape.stage_bytes;
    patches = first_ring + group * ring_bytes, weights = first_ring + GROUPS * ring_bytes;
  }
};

struct Tile {
  int first_pixel, rows, columns;
  Window window;

  RC_DEVICE Tile(u32 index, const HaloShape& shape) {
    const int width = shape.axis[0].outputs.value, height = shape.axis[1].outputs.value;
    const int column = peel(index, shape.tiles_across) * shape.columns,
              row = peel(index, shape.tiles_down) * shape.rows;
    first_pixel = (index * height + row) * width + column;
    rows = lesser(shape.rows, height - row), columns = lesser(shape.columns, width - column);
    const int layer = peel(index, shape.axis[2].outputs);
    window = {{column - shape.axis[0].pad, row - shape.axis[1].pad, layer * shape.axis[2].stride - shape.axis[2].pad},
              int(index)};
  }

  // The flat output index of one of the warpgroup's pixels, or -1 if it lies in the halo or outside the image.
  RC_DEVICE int locate(u32 pixel, const HaloShape& shape) const {
    u32 place = pixel / kBlockPixels * shape.block_step + pixel % kBlockPixels / 8 * shape.group_step + pixel % 8;
    const int column = peel(place, shape.pitch), row = place;
    return row < rows && column < columns ? first_pixel + row * int(shape.axis[0].outputs.value) + column : -1;
  }
};

// The first output channel of all this block's tiles.
RC_DEVICE int own_filter(const HaloShape& shape) {
  u32 block = blockIdx.x;
  return peel(block, shape.channel_tiles) * TILE_K;
}

template <class Visit> RC_DEVICE void for_each_tile(const HaloShape& shape, int group, Visit visit) {
  const int first = quotient(blockIdx.x, shape.channel_tiles) + group * shape.workers;
  RC_ROLLED for (int index = first; index < shape.tiles; index += GROUPS * shape.workers) visit(Tile(index, shape));
}

// In the order in which they are used: by depth tap, channel block, then the other taps.
RC_DEVICE void load_weights(const Shared& shared, const TensorMap& w, const HaloShape& shape) {
  const int layer_taps = shape.axis[0].taps.value * shape.axis[1].taps.value;
  const int steps = shape.axis[2].taps.value * shape.channel_blocks * layer_taps;
  if (lane_index() == 0) shared.weights_full.arrive_expect_tx(steps * kWeightBytes);
  __syncwarp();
  RC_ROLLED for (int step = lane_index(); step < steps; step += kWarp) {
    const int stage = step / layer_taps, layer = stage / shape.channel_blocks, block = stage % shape.channel_blocks;
    const WeightPlace place{shape.transposed, block * kStepChannels, layer * layer_taps + step % layer_taps,
                            layer_taps * int(shape.axis[2].taps.value), own_filter(shape)};
    load_step_weights(shared.weights + step * kWeightBytes, w, shared.weights_full, place);
  }
  __syncwarp();
}

// By one thread from a channels-last input, else by a warpgroup.
RC_DEVICE void load_patches(const TensorMap& x, const HaloShape& shape, int group, int warp) {
  const Shared shared(shape, group);
  BatchLoader loader(warp, kGroupWarps);
  Cursor cursor;
  for_each_tile(shape, group, [&](const Tile& tile) {
    Window window = tile.window;
    RC_ROLLED for (int layer = 0; layer < shape.axis[2].taps.value;
                   ++layer, window.corner[2] += shape.axis[2].dilation.value) {
      RC_ROLLED for (int block = 0; block < shape.channel_blocks; ++block, cursor.advance(shape.stages)) {
        const u32 stage = shared.patches + cursor.slot * shape.stage_bytes, channel = block * kStepChannels;
        const Mbarrier full = shared.full[cursor.slot], empty = shared.empty[cursor.slot];
        if constexpr (kTransposes) {
          const Axis* axis = shape.axis;
          const Rectangle patch{shape.planar,     {axis[0].inputs, axis[1].inputs, axis[2].inputs},
                                window,           shape.runs,
                                shape.run_length, int(shape.pitch.value),
                                int(channel),     stage};
          loader.fill<RectangleColumn<ROW>>(patch, shape.planar.batches, empty, cursor.parity, full);
        } else {
          empty.wait(cursor.parity ^ 1);
          full.arrive_expect_tx(shape.runs * shape.pitch.value * ROW);
          tma_load(stage, x, full, channel, window.corner, window.image);
        }
      }
    }
  });
}

// All of one stage's taps. `weights` moves on past them.
template <class Way>
RC_DEVICE void sum_stage(Sums (&sums)[BLOCKS], u32 patch, u64& weights, bool add, const HaloShape& shape) {
  constexpr int kPixelChunks = ROW / kChunk;
  const Axis &across = shape.axis[0], &down = shape.axis[1];
  const u32 row_chunks = down.dilation.value * shape.pitch.value * kPixelChunks,
            block_chunks = shape.block_step * kPixelChunks;
  u64 row_start = matrix_descriptor<ROW>(patch, shape.group_step * ROW), pixels = row_start;
  u32 column = 0;
  RC_ROLLED for (int left = across.taps.value * down.taps.value; left > 0;
                 --left, add = true, weights += kWeightBytes / kChunk) {
    wgmma_fence();
    RC_UNROLL for (int slice = 0; slice < kSlices; ++slice) {
      RC_UNROLL for (int block = 0; block < BLOCKS; ++block) {
        wgmma<Way::kTransposed>(sums[block], pixels + (block * block_chunks + slice * kSliceChunks),
                                weights + slice * Way::kSliceStep, add || slice);
      }
    }
    wgmma_commit_group();
    pixels += across.dilation.value * kPixelChunks;
    if (++column == across.taps.value) column = 0, pixels = row_start += row_chunks;
  }
  wgmma_wait_group<0>();
}

template <class Way>
RC_DEVICE void sum_tile(Sums (&sums)[BLOCKS], const Shared& shared, Cursor& cursor, const HaloShape& shape) {
  const int stages = shape.axis[2].taps.value * shape.channel_blocks;
  u64 weights = Way::descriptor(shared.weights);
  RC_ROLLED for (int stage = 0; stage < stages; ++stage, cursor.advance(shape.stages)) {
    shared.full[cursor.slot].wait(cursor.parity);
    sum_stage<Way>(sums, shared.patches + cursor.slot * shape.stage_bytes, weights, stage, shape);
    shared.empty[cursor.slot].arrive_once_a_warp();
  }
  pin(sums);
}

RC_DEVICE void consume(const HaloShape& shape, const Output& output, int group) {
  const Shared shared(shape, group);
  Writer writer(output, shared.staging, group);
  Sums sums[BLOCKS] = {};  // ptxas 12 serialises wgmma over sums that start undefined.
  Cursor cursor;
  writer.prepare(own_filter(shape), output.channels);
  shared.weights_full.wait(0);
  for_each_tile(shape, group, [&](const Tile& tile) {
    const auto place_of = [&](int pixel) { return tile.locate(pixel, shape); };
    writer.prefetch_residual(own_filter(shape), place_of);
    if (kMayTranspose && shape.transposed) sum_tile<TransposedWeights>(sums, shared, cursor, shape);
    else sum_tile<PlainWeights>(sums, shared, cursor, shape);
    writer.write(sums, own_filter(shape), place_of, Rows{shape.pitch, 0, tile.columns});
  });
}

RC_KERNEL(Team::kThreads, 1)
hopper_halo(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w,
            const __grid_constant__ HaloShape shape, const __grid_constant__ Output output) {
  // Set up, while the kernel before this one may still run.
  const int warp = warp_index(), loader = warp - GROUPS * kGroupWarps;
  if (warp < GROUPS && lane_index() < shape.stages) {
    const Shared shared(shape, warp);
    shared.full[lane_index()].init(kTransposes ? shape.planar.batches : 1),
        shared.empty[lane_index()].init(kGroupWarps);
  }
  if (loader == 0 && lane_index() == 0)
    Shared(shape, 0).weights_full.init(1), prefetch_tensormap(x), prefetch_tensormap(w);
  fence_mbarrier_init();
  __syncthreads();
  griddepcontrol_wait();

  if (loader >= 0) {  // Producers: TMA, or loads that transpose.
    Team::become_producer();
    if constexpr (kTransposes) load_patches(x, shape, loader / kGroupWarps, loader % kGroupWarps);
    else if (loader < GROUPS && lane_index() == 0) load_patches(x, shape, loader, 0);
  } else {  // Consumers: fetch the weights once, then wgmma and the epilogue for each tile.
    if (warp == 0) load_weights(Shared(shape, 0), w, shape);
    Team::become_consumer();
    consume(shape, output, warp / kGroupWarps);
  }
}
