// Writes up to two strided tensors, an input and its filters, in the channels-last form that TMA needs.
// A block turns 128 pixels by 128 bytes of channels round in shared memory. The host defines ELEMENT_BYTES.
#include "common/divisor.h"
#include "hopper/arguments.h"
#include "hopper/instructions/shared_memory.cuh"
#include "hopper/instructions/sync.cuh"
#include "hopper/instructions/tf32.cuh"

using namespace rc;
using Element = Bits<ELEMENT_BYTES>;

constexpr int kThreads = 256, kPixels = 128, kRow = 128, kChunks = kRow / kChunk,
              kChunkChannels = kChunk / ELEMENT_BYTES;
constexpr int kPasses = kPixels * kChunks / kThreads;

static_assert(kThreads % kPixels == 0 && kThreads / kPixels * kPasses == kChunks, "the threads cover a tile exactly");

RC_DEVICE const Element* source_pixel(const RepackJob& job, u32 pixel) {
  const Element* from = static_cast<const Element*>(job.source);
  RC_UNROLL for (int i = 0; i < 4; ++i) from += peel(pixel, job.size[i]) * job.stride[i];
  return from + pixel * job.image_stride;
}

// With `Whole`, all of the chunk's channels exist.
template <bool Whole> RC_DEVICE uint4 gather_chunk(const RepackJob& job, const Element* pixel, int chunk) {
  const int step = 1 + job.even_first,
            channel = chunk * kChunkChannels - (job.even_first & chunk) * (kChunkChannels - 1);
  const Element* from = pixel + channel * job.channel_stride;
  Pack<Element, kChunkChannels> gathered;
  if (ELEMENT_BYTES == 4 && job.run_stride) {
    RC_UNROLL for (int i = 0; i < kChunkChannels; ++i) {
      u32 run = channel + i * step;
      const u32 within = peel(run, job.run);
      gathered.at[i] = channel + i * step < job.channels ? pixel[run * job.run_stride + within] : 0;
    }
    return bit_cast<uint4>(gathered);
  }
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
  RC_UNROLL for (int pass = 0; pass < kPasses; ++pass) chunks[pass] =
      gather_chunk<Whole>(job, pixel, first_chunk + own_chunk + pass);
  RC_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    shared_at<uint4>(tile + swizzled<kRow>(row * kRow + (own_chunk + pass) * kChunk)) = chunks[pass];
  }
}

RC_DEVICE void write_chunk(const RepackJob& job, i64 index, uint4 bits) {
  uint4* to = static_cast<uint4*>(job.target) + index;
  if (ELEMENT_BYTES == 4 && job.split) {
    Pack<u32, 4> high = bit_cast<Pack<u32, 4>>(bits), low;
    RC_UNROLL for (int i = 0; i < 4; ++i) split_tf32(high.at[i], high.at[i], low.at[i]),
        low.at[i] = round_to_tf32(low.at[i]);
    to[i64(job.pixels) * job.row_chunks.value] = bit_cast<uint4>(low);
    bits = bit_cast<uint4>(high);
  }
  *to = bits;
}

RC_DEVICE void transpose(const RepackJob& job, u32 block) {
  __shared__ uint4 buffer[kPixels * kChunks];
  const u32 tile = __cvta_generic_to_shared(buffer);

  // Read along the pixels.
  const int first_chunk = peel(block, job.channel_tiles) * kChunks, chunk = first_chunk + threadIdx.x % kChunks;
  if ((first_chunk + kChunks) * kChunkChannels <= job.channels)
    read_tile<true>(tile, job, block * kPixels, first_chunk);
  else read_tile<false>(tile, job, block * kPixels, first_chunk);
  __syncthreads();

  // Write along the channels.
  RC_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    const u32 place = pass * kThreads + threadIdx.x, pixel = block * kPixels + place / kChunks;
    if (pixel >= job.pixels || chunk >= job.row_chunks.value) continue;
    const uint4 bits = shared_at<uint4>(tile + swizzled<kRow>(place * kChunk));
    write_chunk(job, i64(pixel) * job.row_chunks.value + chunk, bits);
  }
}

// For a source whose channels already lie side by side.
RC_DEVICE void copy(const RepackJob& job, u32 block) {
  const u32 first = block * kPasses * kThreads + threadIdx.x, count = job.pixels * job.row_chunks.value;
  uint4 chunks[kPasses];
  RC_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    u32 pixel = lesser(first + pass * kThreads, count - 1);
    const int chunk = peel(pixel, job.row_chunks);
    chunks[pass] = gather_chunk<false>(job, source_pixel(job, pixel), chunk);
  }
  RC_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    if (first + pass * kThreads < count) write_chunk(job, first + pass * kThreads, chunks[pass]);
  }
}

RC_KERNEL(kThreads, 4)
hopper_repack(const __grid_constant__ RepackJob first, const __grid_constant__ RepackJob second) {
  griddepcontrol_wait();
  const bool later = blockIdx.x >= first.blocks;
  const RepackJob& job = later ? second : first;
  const u32 block = later ? blockIdx.x - first.blocks : blockIdx.x;
  if (job.channel_stride == 1) copy(job, block);
  else transpose(job, block);
}
