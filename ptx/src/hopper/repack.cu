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

RC_DEVICE void read_tile(u32 tile, const RepackJob& job, u32 first_pixel, int first_chunk) {
  const int row = threadIdx.x % kPixels, own_chunk = threadIdx.x / kPixels * kPasses;
  u32 rest = first_pixel + row;
  if (rest >= job.pixels) return;
  const Element* pixel = static_cast<const Element*>(job.source);
  RC_UNROLL for (int i = 0; i < 3; ++i) pixel += peel(rest, job.size[i]) * job.stride[i];
  pixel += rest * job.image_stride;
  Pack<Element, kChunkChannels> chunks[kPasses];
  RC_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    const int chunk = first_chunk + own_chunk + pass, step = 1 + job.even_first;
    const int channel = chunk * kChunkChannels - (job.even_first & chunk) * (kChunkChannels - 1);
    const Element* from = pixel + channel * job.channel_stride;
    RC_UNROLL for (int i = 0; i < kChunkChannels; ++i, from += step * job.channel_stride) {
      chunks[pass].at[i] = channel + i * step < job.channels ? *from : 0;
    }
  }
  RC_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    shared_at<uint4>(tile + swizzled<kRow>(row * kRow + (own_chunk + pass) * kChunk)) = bit_cast<uint4>(chunks[pass]);
  }
}

RC_DEVICE void write_tile(u32 tile, const RepackJob& job, u32 first_pixel, int first_chunk) {
  const int row_chunks = job.row / kChunkChannels, chunk = first_chunk + threadIdx.x % kChunks;
  RC_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    const u32 place = pass * kThreads + threadIdx.x, pixel = first_pixel + place / kChunks;
    if (pixel >= job.pixels || chunk >= row_chunks) continue;
    uint4* to = static_cast<uint4*>(job.target) + i64(pixel) * row_chunks + chunk;
    uint4 bits = shared_at<uint4>(tile + swizzled<kRow>(place * kChunk));
    if (ELEMENT_BYTES == 4 && job.split) {
      Pack<u32, 4> high = bit_cast<Pack<u32, 4>>(bits), low;
      RC_UNROLL for (int i = 0; i < 4; ++i) split_tf32(high.at[i], high.at[i], low.at[i]), low.at[i] = round_to_tf32(low.at[i]);
      to[i64(job.pixels) * row_chunks] = bit_cast<uint4>(low);
      bits = bit_cast<uint4>(high);
    }
    *to = bits;
  }
}

RC_DEVICE void repack(const RepackJob& job, u32 block) {
  __shared__ uint4 buffer[kPixels * kChunks];
  const u32 tile = __cvta_generic_to_shared(buffer);
  const int first_chunk = peel(block, job.channel_tiles) * kChunks;
  read_tile(tile, job, block * kPixels, first_chunk);
  __syncthreads();
  write_tile(tile, job, block * kPixels, first_chunk);
}

RC_KERNEL(kThreads, 4) hopper_repack(const __grid_constant__ RepackJob first, const __grid_constant__ RepackJob second) {
  await_earlier_kernels();
  const bool later = blockIdx.x >= first.blocks;
  repack(later ? second : first, later ? blockIdx.x - first.blocks : blockIdx.x);
}
