// Writes up to two strided tensors, an input and its filters, in the channels-last form that the copy engine needs.
// A block turns 128 pixels by 128 bytes of channels round in shared memory. The host defines ELEMENT_BYTES.
#include "common/divisor.h"
#include "hopper/arguments.h"
#include "hopper/shared_memory.cuh"
#include "hopper/sync.cuh"
#include "hopper/tf32.cuh"

using namespace rc;
using Element = Bits<ELEMENT_BYTES>;

constexpr int kThreads = 256, kPixels = 128, kRow = 128, kChunks = kRow / kChunk, kChunkChannels = kChunk / ELEMENT_BYTES;
constexpr int kPasses = kPixels * kChunks / kThreads;

RC_DEVICE const Element* source_pixel(const RepackJob& job, u32 pixel) {
  const Element* from = static_cast<const Element*>(job.source);
  RC_UNROLL for (int i = 0; i < 3; ++i) from += peel(pixel, job.size[i]) * job.stride[i];
  return from + pixel * job.image_stride;
}

// With `Whole`, all of the chunk's channels exist.
template <bool Whole> RC_DEVICE uint4 gather_chunk(const RepackJob& job, const Element* pixel, int chunk) {
  const int step = 1 + job.even_first, channel = chunk * kChunkChannels - (job.even_first & chunk) * (kChunkChannels - 1);
  const Element* from = pixel + channel * job.channel_stride;
  Pack<Element, kChunkChannels> gathered;
  RC_UNROLL for (int i = 0; i < kChunkChannels; ++i, from += step * job.channel_stride) {
    gathered.at[i] = Whole || channel + i * step < job.channels ? *from : 0;
  }
  return bit_cast<uint4>(gathered);
}

// Neighbouring threads read neighbouring pixels.
template <bool Whole> RC_DEVICE void read_tile(u32 tile, const RepackJob& job, u32 first_pixel, int first_chunk) {
  const int row = threadIdx.x % kPixels, own_chunk = threadIdx.x / kPixels * kPasses;
  if (first_pixel + row >= job.pixels) return;
  const Element* pixel = source_pixel(job, first_pixel + row);
  uint4 chunks[kPasses];
  RC_UNROLL for (int pass = 0; pass < kPasses; ++pass) chunks[pass] = gather_chunk<Whole>(job, pixel, first_chunk + own_chunk + pass);
  RC_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    shared_at<uint4>(tile + swizzled<kRow>(row * kRow + (own_chunk + pass) * kChunk)) = chunks[pass];
  }
}

// Neighbouring threads write neighbouring chunks, which `fetch(place in the tile, pixel, chunk)` gives them.
template <class Fetch> RC_DEVICE void write_tile(const RepackJob& job, u32 first_pixel, int first_chunk, Fetch fetch) {
  const int row_chunks = job.row / kChunkChannels, chunk = first_chunk + threadIdx.x % kChunks;
  if (chunk >= row_chunks) return;
  uint4 chunks[kPasses];
  RC_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    const u32 place = pass * kThreads + threadIdx.x;
    chunks[pass] = fetch(place, lesser<u32>(first_pixel + place / kChunks, job.pixels - 1), chunk);
  }
  RC_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    const u32 pixel = first_pixel + (pass * kThreads + threadIdx.x) / kChunks;
    if (pixel >= job.pixels) return;
    uint4* to = static_cast<uint4*>(job.target) + i64(pixel) * row_chunks + chunk;
    if (ELEMENT_BYTES == 4 && job.split) {
      Pack<u32, 4> high = bit_cast<Pack<u32, 4>>(chunks[pass]), low;
      RC_UNROLL for (int i = 0; i < 4; ++i) split_tf32(high.at[i], high.at[i], low.at[i]), low.at[i] = round_to_tf32(low.at[i]);
      to[i64(job.pixels) * row_chunks] = bit_cast<uint4>(low);
      chunks[pass] = bit_cast<uint4>(high);
    }
    *to = chunks[pass];
  }
}

RC_DEVICE void repack(const RepackJob& job, u32 block) {
  __shared__ uint4 buffer[kPixels * kChunks];
  const u32 tile = __cvta_generic_to_shared(buffer);
  const int first_chunk = peel(block, job.channel_tiles) * kChunks;
  const u32 first_pixel = block * kPixels;
  if (job.channel_stride == 1) {  // There is nothing to turn round.
    return write_tile(job, first_pixel, first_chunk, [&](u32, u32 pixel, int chunk) { return gather_chunk<false>(job, source_pixel(job, pixel), chunk); });
  }
  if ((first_chunk + kChunks) * kChunkChannels <= job.channels) read_tile<true>(tile, job, first_pixel, first_chunk);
  else read_tile<false>(tile, job, first_pixel, first_chunk);
  __syncthreads();
  write_tile(job, first_pixel, first_chunk, [&](u32 place, u32, int) { return shared_at<uint4>(tile + swizzled<kRow>(place * kChunk)); });
}

RC_KERNEL(kThreads, 4) hopper_repack(const __grid_constant__ RepackJob first, const __grid_constant__ RepackJob second) {
  await_earlier_kernels();
  const bool later = blockIdx.x >= first.blocks;
  repack(later ? second : first, later ? blockIdx.x - first.blocks : blockIdx.x);
}
