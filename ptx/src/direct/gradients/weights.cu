// The weight gradient of layers too thin for a tiled product: depthwise, small groups, or few channels on either side.
// mma sums over 16 pixels. Its rows are two units, each a chunk of x at one tap, and its columns a chunk of y. Small
// groups share a chunk, and the products across groups are dropped at the end.
// A block sums one slab of the weights over its share of the tiles, and writes it as one part for portable/sum.cu.
#include "direct/gradients/staging.h"
#include "direct/product.h"

using namespace rc;

static_assert(WARP_CHUNKS == 1 || WARP_CHUNKS % 2 == 0, "chunks of y are loaded alone or in pairs");

constexpr int kStepPixels = 16;
constexpr int kWarpUnits = 2 * UNIT_PAIRS;
constexpr int kWarpFilters = WARP_CHUNKS * kChunkChannels;
constexpr int kWarpSums = kWarpUnits * kChunkChannels * kWarpFilters;

using Sums = Accumulator[UNIT_PAIRS][WARP_CHUNKS];

// A warp's share, and where its lane's rows lie in a pixel's window.
struct Role {
  int pixel_warp;
  int units[UNIT_PAIRS];
  int chunks[(WARP_CHUNKS + 1) / 2];

  RC_DEVICE explicit Role(const WeightsTiling& tiling) {
    u32 warp = warp_index();
    const int first_unit = split(warp, tiling.unit_warps) * kWarpUnits;
    const int first_chunk = split(warp, tiling.filter_warps) * WARP_CHUNKS;
    const int bundle = split(warp, tiling.bundle_warps), second = lane_index() / kStepPixels;
    pixel_warp = warp;
    // Rows and columns past the last repeat it, and are dropped.
    RC_UNROLL for (int i = 0; i < UNIT_PAIRS; ++i) {
      u32 tap = lesser(first_unit + 2 * i + second, tiling.units - 1);
      const int chunk = split(tap, tiling.x.bundle_chunks) + bundle * tiling.x.bundle_chunks.value;
      const int w = split(tap, tiling.taps_w), h = split(tap, tiling.taps_h);
      units[i] = chunk * kChunk + w * tiling.tap_w_step + h * tiling.tap_h_step + tap * tiling.tap_d_step;
    }
    const int y_chunks = tiling.y.bundle_chunks.value;
    RC_UNROLL for (int i = 0; i < (WARP_CHUNKS + 1) / 2; ++i) {
      chunks[i] = (bundle * y_chunks + lesser(first_chunk + 2 * i + second, y_chunks - 1)) * kChunk;
    }
  }
};

RC_DEVICE void fill_tables(const Shape& shape, const Staging& x) {
  if (thread_index() == 0) shared_at<Chunk>(kZerosAt) = {};
  if (x.loads != kFolded) return;
  constexpr int kFarOutside = 1 << 30;
  RC_ROLLED for (int slot = thread_index(); slot < x.chunks.value * kChunkChannels; slot += kThreads) {
    const int tap = slot / shape.c, column = tap * shape.dilation_w;
    const int offset = column * x.pixel_pitch + slot % shape.c * x.channel_pitch;
    const bool exists = tap < shape.filter_w;
    shared_at<FoldedSlot>(kTableAt + slot * sizeof(FoldedSlot)) = {offset, exists ? column : kFarOutside};
  }
}

RC_DEVICE void add_tile(const Shape& shape, const WeightsTiling& tiling, const Role& role, const Corner& corner,
                        int stage, Sums& sums) {
  const int rows = lesser(tiling.tiles.height, shape.out_h - corner.row), columns = shape.out_w - corner.column;
  const int pixels = role.pixel_warp < tiling.pixel_warps ? rows * tiling.tiles.width.value : 0;
  const int x_at = stage + tiling.x.at + tiling.lead * tiling.x.pitch, y_at = stage + tiling.y.at;
  RC_ROLLED for (int first = role.pixel_warp * kStepPixels; first < pixels; first += tiling.pixel_warps * kStepPixels) {
    // Both sides of a pixel past the edge are zeros, since a zero would not cancel an infinity.
    static_assert(kZerosAt == 0, "a factor of 0 leads there");
    const int pixel = first + lane_index() % kStepPixels;
    u32 row = pixel;
    const int column = split(row, tiling.tiles.width), exists = pixel < pixels && column < columns;
    const int window = exists * (x_at + row * tiling.row_step + column * tiling.column_step);
    const int gradient = exists * (y_at + pixel * tiling.y.pitch);

    Operand y[WARP_CHUNKS][2];
    RC_UNROLL for (int i = 0; i < WARP_CHUNKS; i += 2) {
      u32 words[WARP_CHUNKS == 1 ? 2 : 4];
      ldmatrix<sizeof(words) / 4, true>(words, gradient + exists * role.chunks[i / 2]);
      RC_UNROLL for (int j = 0; j < sizeof(words) / 4; ++j) y[i + j / 2][j % 2] = Operand::of(words[j]);
    }
    RC_UNROLL for (int pair = 0; pair < UNIT_PAIRS; ++pair) {
      u32 words[4];
      ldmatrix<4, true>(words, window + exists * role.units[pair]);
      const Operand x[] = {Operand::of(words[0]), Operand::of(words[2]), Operand::of(words[1]), Operand::of(words[3])};
      RC_UNROLL for (int i = 0; i < WARP_CHUNKS; ++i) sums[pair][i].add(x, y[i]);
    }
  }
}

// Sums lie as [warp][unit][filter][slot].
RC_DEVICE int place_of_sum(int warp, int unit, int filter, int slot) {
  return (warp * kWarpSums + (unit * kWarpFilters + filter) * kChunkChannels + slot) * sizeof(f32);
}

RC_DEVICE void share_sums(const Sums& sums) {
  const int slot = lane_index() / kQuad, filter = lane_index() % kQuad * 2;
  RC_UNROLL for (int pair = 0; pair < UNIT_PAIRS; ++pair) {
    RC_UNROLL for (int chunk = 0; chunk < WARP_CHUNKS; ++chunk) {
      RC_UNROLL for (int i = 0; i < 4; ++i) {
        const int place = place_of_sum(warp_index(), 2 * pair + i / 2, chunk * kChunkChannels + filter + i % 2, slot);
        shared_at<f32>(place) = sums[pair][chunk].sum(i);
      }
    }
  }
}

// Each weight of the slab finds its sum in every warp that took a share of the pixels.
RC_DEVICE void write_part(const Shape& shape, const WeightsTiling& tiling, const Slab& x, const Slab& y, f32* part) {
  const bool folded = tiling.x.loads == kFolded;
  const int taps = shape.filter_w * tiling.filter_rows.value;
  const int share_warps = tiling.unit_warps.value * tiling.filter_warps.value * tiling.bundle_warps.value;
  const u32 weights = tiling.slab_channels.value * taps * tiling.slab_filters.value * tiling.bundle_warps.value;
#pragma unroll 2
  for (u32 index = thread_index(); index < weights; index += kThreads) {
    u32 bundle = index;
    const int slab_channel = split(bundle, tiling.slab_channels), tap_w = split(bundle, tiling.filter_w);
    const int tap_row = split(bundle, tiling.filter_rows), slab_filter = split(bundle, tiling.slab_filters);
    const int channel = x.first_chunk * kChunkChannels + slab_channel;
    const int bundle_filter = y.first_chunk * kChunkChannels + slab_filter;
    const int filter = (y.first_bundle + bundle) * tiling.y.bundle_channels + bundle_filter;
    if (channel >= shape.c || bundle_filter >= tiling.y.bundle_channels || filter >= tiling.y.channels) continue;

    const int tap = tap_row * shape.filter_w + tap_w;
    const u32 slot = slab_channel + shape.c * (folded ? tap_w : quotient(bundle_filter, tiling.group_filters));
    const u32 unit = (folded ? tap_row : tap) * tiling.x.bundle_chunks.value + slot / kChunkChannels;
    const int filter_warp = bundle * tiling.filter_warps.value + slab_filter / kWarpFilters;
    const int warp = filter_warp * tiling.unit_warps.value + unit / kWarpUnits;
    int place = place_of_sum(warp, unit % kWarpUnits, slab_filter % kWarpFilters, slot % kChunkChannels);
    f32 sum = 0;
    RC_ROLLED for (int i = 0; i < tiling.pixel_warps; ++i, place += share_warps * kWarpSums * sizeof(f32)) {
      sum += shared_at<f32>(place);
    }
    part[filter * shape.c * taps + tap * tiling.tap_pitch + channel * tiling.channel_pitch] = sum;
  }
}

RC_KERNEL(kThreads, MIN_BLOCKS)
direct_weight_gradient(const In* x, f32* parts, const In* y, u32 tiles, Shape shape, WeightsTiling tiling) {
  // 1. Find the block's slab and the warp's share of it.
  u32 part = block_x();
  const int x_chunk = split(part, tiling.x_slabs) * tiling.x.bundle_chunks.value;
  const int y_chunk = split(part, tiling.y_slabs) * tiling.y.bundle_chunks.value;
  const int first_bundle = split(part, tiling.bundle_sets) * tiling.bundle_warps.value;
  const Slab x_slab = {first_bundle, x_chunk}, y_slab = {first_bundle, y_chunk};
  const Role role(tiling);
  fill_tables(shape, tiling.x);
  await_earlier_work();

  // 2. Sum over this part's tiles.
  Sums sums;
  const auto fetch = [&](const Corner& corner, int stage) {
    const Corner window = {corner.sample, corner.depth * shape.stride_d - shape.pad_d,
                           corner.row * shape.stride_h - shape.pad_h,
                           corner.column * shape.stride_w - shape.pad_w - tiling.lead};
    Box(tiling.y, y, y_slab, corner, stage).fetch<false>();
    Box(tiling.x, x, x_slab, window, stage).fetch<true>();
  };
  const auto use = [&](const Corner& corner, int stage) { add_tile(shape, tiling, role, corner, stage, sums); };
  for_each_tile(tiling.tiles, part, tiles, tiling.splits, fetch, use);

  // 3. Join the warps' sums, where the stages were, and write them in the weights' order.
  sync_block();
  share_sums(sums);
  sync_block();
  write_part(shape, tiling, x_slab, y_slab, parts + i64(part) * tiling.part_pitch);
}
