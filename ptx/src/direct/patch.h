// A tile of gather.cu, and the patch of input that it needs, copied to shared memory with its padding as zeros.
// Each pitch of the patch is congruent to the input's, modulo 16, so aligned chunks land aligned and every tap
// still lies at a fixed distance from its pixel.
#pragma once
#include "direct/results.h"
#include "direct/runs.h"

namespace rc {

RC_DEVICE int pixel_bytes(const Shape& shape) { return sizeof(In) * (CHANNELS_LAST ? shape.c : 1); }

struct Tile {
  int image;  // counts samples, and within them groups
  int depth;
  int sheet_begin;  // pixels of the output plane
  int begin;
  int next;  // where the next tile begins
  int end;   // later than that, if tiles overlap
  int first_row;
  int first_column;
  int rows;

  RC_DEVICE Tile(const Shape& shape, const GatherTiling& tiling, u32 index, int group) {
    const int in_sheet = split(index, tiling.sheet_tiles) * tiling.tile_pixels;
    sheet_begin = split(index, tiling.plane_sheets) * tiling.sheet_pixels;
    depth = split(index, tiling.out_d);
    image = index * shape.groups + group;
    begin = sheet_begin + in_sheet;
    next = sheet_begin + lesser(in_sheet + tiling.tile_pixels, tiling.sheet_pixels);
    end = STAGED ? lesser(next + tiling.overlap, sheet_begin + tiling.sheet_pixels) : next;
    first_row = quotient(begin, tiling.out_w);
    first_column = tiling.sheet_pixels == shape.out_w ? in_sheet : 0;
    rows = quotient(end - 1, tiling.out_w) - first_row + 1;
  }
};

class Patch {
 public:
  RC_DEVICE Patch(const Shape& shape, const GatherTiling& tiling, const Tile& tile, const In* x, int buffer)
      : shape(shape), tiling(tiling), row_bytes(shape.in_w * pixel_bytes(shape)) {
    const In* image = x + i64(tile.image) * (shape.c * shape.in_d * shape.in_h * shape.in_w);
    image_at = misalignment(image);
    base = reinterpret_cast<const char*>(image) - image_at;
    first_depth = tile.depth * shape.stride_d - shape.pad_d;
    first_row = tile.first_row * shape.stride_h - shape.pad_h;
    left = (tile.first_column * shape.stride_w - shape.pad_w) * pixel_bytes(shape);
    const int height = (tile.rows - 1) * shape.stride_h + (shape.filter_h - 1) * shape.dilation_h + 1;
    rows = height * shape.filter_d * tiling.planes.value;
    const int corner = image_at + (first_depth * shape.in_h + first_row) * row_bytes + left;
    origin = tiling.patches_at + buffer * tiling.patch_bytes + (corner & (kChunk - 1));
  }

  RC_DEVICE void fetch() const {
    // The chunk in which the image ends; one with no data, if it ends on a boundary.
    const int last_chunk = (image_at + shape.c * shape.in_d * shape.in_h * shape.in_w * int(sizeof(In))) & -kChunk;
    RC_ROLLED for (u32 index = thread_index(); index < rows * tiling.row_threads.value; index += THREADS) {
      u32 rest = index;
      int along = split(rest, tiling.row_threads) * kChunk;
      const Row row = locate(rest);
      const int first = (row.start + left) & -kChunk, end = row.inside ? row.start + row_bytes : first;
#pragma unroll 2
      for (; along < tiling.row_chunks * kChunk; along += tiling.row_threads.value * kChunk) {
        const int source = first + along;
        const bool has_data = source + kChunk > row.start && source < end;
        const int target = (row.target & -kChunk) + along, bytes = has_data ? lesser(end - source, kChunk) : 0;
        if (has_data && source == last_chunk) copy_last_chunk(target, base + source, bytes);
        else fetch_chunk(target, base + u32(has_data ? source : 0), bytes);
      }
    }
  }

  // The chunk that holds a row's first element brought the end of the row before, where padding belongs.
  RC_DEVICE void await() const {
    await_chunks();
    if (!tiling.clear_margin || left >= 0) return;
    const int fetched = tiling.row_chunks * kChunk;
    RC_ROLLED for (u32 index = thread_index(); index < rows; index += THREADS) {
      const int target = locate(index).target, data = target - left;
      if (data - (target & -kChunk) >= fetched) continue;
      RC_ROLLED for (int at = greater(data & -kChunk, target); at < data; at += sizeof(In)) shared_at<In>(at) = In{};
    }
    sync_block();
  }

  // Where the first tap of a pixel of the tile lies.
  RC_DEVICE int window(const Tile& tile, u32 pixel) const {
    const int column = split(pixel, tiling.out_w) - tile.first_column;
    const int row = pixel - tile.first_row;
    return origin + row * (shape.stride_h * tiling.row_pitch) + column * (shape.stride_w * pixel_bytes(shape));
  }

 private:
  struct Row {
    int start;   // of the input's whole row, from `base`
    int target;  // of the patch's part of it
    bool inside;
  };

  RC_DEVICE Row locate(u32 index) const {
    const int slice = split(index, tiling.filter_d);
    const int plane = CHANNELS_LAST ? 0 : split(index, tiling.planes);
    const int depth = first_depth + slice * shape.dilation_d, row = first_row + index;
    return {image_at + ((plane * shape.in_d + depth) * shape.in_h + row) * row_bytes,
            origin + plane * tiling.plane_pitch + slice * tiling.slice_pitch + int(index) * tiling.row_pitch,
            within(depth, shape.in_d) && within(row, shape.in_h)};
  }

  const Shape& shape;
  const GatherTiling& tiling;
  const int row_bytes;
  const char* base;
  int image_at;
  int first_depth;
  int first_row;
  int left;
  u32 rows;
  int origin;
};

}  // namespace rc
