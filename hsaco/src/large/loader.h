// Brings a stage's chunks from global memory by buffer loads, which give zeros past a buffer's end. So padding, ragged
// tiles and the end of the sum cost no branch: each is only an offset that is out of range.
#pragma once
#include "common/divisor.h"
#include "large/arguments.h"
#include "large/tile.h"

namespace rc::large {

constexpr int kRowsAtOnce = kBlockThreads / kRowChunks;
constexpr int kPixelLoads = kPixels / kRowsAtOnce, kFilterLoads = kFilters / kRowsAtOnce;
constexpr u32 kOutOfRange = 1u << 31;  // and so is it plus any offset within a buffer
constexpr u32 kPastTheEnd = 1u << 31;  // the bit of a tap that is outside for every pixel

static_assert(kPixels % kRowsAtOnce == 0 && kFilters % kRowsAtOnce == 0, "every thread has as many loads");

class Buffer {
  __amdgpu_buffer_rsrc_t resource;

 public:
  RC_DEVICE Buffer(const void* tensor, u64 start, u64 end) {
    constexpr u32 kRawWords = 4 << 15;  // DATA_FORMAT_32: a buffer with no format reads as zeros
    u8* const base = const_cast<u8*>(static_cast<const u8*>(tensor)) + start;
    resource = __builtin_amdgcn_make_buffer_rsrc(base, 0, lesser<u64>(end - start, kOutOfRange - 1), kRawWords);
  }

  RC_DEVICE Words load(u32 offset) const { return __builtin_amdgcn_raw_buffer_load_b128(resource, offset, 0, 0); }
};

// A thread's share of a stage, on its way.
struct Staged {
  Words pixels[kPixelLoads], filters[kFilterLoads];

  RC_DEVICE void deposit(u8* stage) const {
    u8* const own = stage + chunk_offset(thread_index() / kRowChunks, thread_index() % kRowChunks);
    RC_UNROLL for (int j = 0; j < kFilterLoads; ++j) {
      write_shared(own + kPixelBytes + j * kRowsAtOnce * kRowBytes, filters[j]);
    }
    RC_UNROLL for (int i = 0; i < kPixelLoads; ++i) write_shared(own + i * kRowsAtOnce * kRowBytes, pixels[i]);
  }
};

// Where a chunk of the sum lies: from a window's corner, among the taps, and in a filter.
struct Column {
  u32 offset, bits, depth;
};

// Has the value worked out here and kept whole, where the compiler would work it out again at each use.
RC_DEVICE void settle(u32& value) { asm volatile("" : "+v"(value)); }

// A thread keeps to one chunk of each stage's rows. Chunks run on from one tap to the next, so no depth is wasted.
class Loader {
  const LargeShape& shape;
  const u32 first_image;  // each buffer starts at the tile, so that only a tile's span must fit in 31 bits
  const Buffer input, weights;
  u32 corners[kPixelLoads];  // they wrap below zero in the padding
  u32 outside[kPixelLoads];  // a bit for each tap along each axis
  u32 filters[kFilterLoads];
  u32 chunk, end;

 public:
  RC_DEVICE Loader(const void* x, const void* w, const LargeShape& shape, const Place& place)
      : shape(shape),
        first_image(image_of(place.pixel)),
        input(x, u64(first_image) * shape.image_bytes + place.group * shape.tap_chunks.value * kChunkBytes,
              u64(shape.images) * shape.image_bytes),
        weights(w, filter_start(place.group * shape.filters + place.filter),
                filter_start((place.group + 1) * shape.filters)),
        chunk(place.part * shape.part_chunks + thread_index() % kRowChunks),
        end(lesser((place.part + 1) * shape.part_chunks, shape.chunks)) {
    const u32 row = thread_index() / kRowChunks;
    RC_UNROLL for (int i = 0; i < kPixelLoads; ++i) aim(i, place.pixel + row + i * kRowsAtOnce);
    RC_UNROLL for (int j = 0; j < kFilterLoads; ++j) filters[j] = filter_start(row + j * kRowsAtOnce);
  }

  // Where the next stage lies; nowhere, once the block's part is done.
  RC_DEVICE Column advance() {
    u32 tap = chunk;
    u32 offset = peel(tap, shape.tap_chunks) * kChunkBytes, bits = 0;
    RC_UNROLL for (int a = 0; a < 3; ++a) {
      const LargeAxis& axis = shape.axis[a];
      const u32 along = a < 2 ? peel(tap, axis.taps) : tap;
      offset += along * axis.tap_pitch;
      bits |= axis.first_bit << (along & 31);
    }
    Column column = {offset, chunk < end ? bits : kPastTheEnd, chunk < end ? chunk * kChunkBytes : kOutOfRange};
    settle(column.offset), settle(column.bits), settle(column.depth);
    chunk += kRowChunks;
    return column;
  }

  RC_DEVICE void fetch(Staged& staged, const Column& column) const {
    RC_UNROLL for (int j = 0; j < kFilterLoads; ++j) staged.filters[j] = weights.load(filters[j] + column.depth);
    RC_UNROLL for (int i = 0; i < kPixelLoads; ++i) {
      staged.pixels[i] = input.load(outside[i] & column.bits ? kOutOfRange : corners[i] + column.offset);
    }
  }

 private:
  RC_DEVICE u64 filter_start(u32 filter) const { return u64(filter) * shape.chunks * kChunkBytes; }

  RC_DEVICE u32 image_of(u32 pixel) const {
    RC_UNROLL for (int a = 0; a < 3; ++a) pixel = quotient(pixel, shape.axis[a].outputs);
    return pixel;
  }

  static RC_DEVICE u32 taps_before(i32 edge, i32 corner, const LargeAxis& axis) {
    return edge > corner ? lesser(quotient(edge - corner - 1, axis.dilation) + 1, axis.taps.value) : 0;
  }

  RC_DEVICE void aim(int i, u32 pixel) {
    u32 rest = pixel, inside = 0;
    corners[i] = 0;
    RC_UNROLL for (int a = 0; a < 3; ++a) {
      const LargeAxis& axis = shape.axis[a];
      const i32 corner = peel(rest, axis.outputs) * axis.stride - axis.padding;
      corners[i] += corner * axis.pitch;
      inside |=
          (axis.first_bit << taps_before(axis.size, corner, axis)) - (axis.first_bit << taps_before(0, corner, axis));
    }
    corners[i] += (rest - first_image) * shape.image_bytes;
    outside[i] = pixel < shape.pixels ? ~inside : ~0u;
    settle(corners[i]);
  }
};

}  // namespace rc::large
