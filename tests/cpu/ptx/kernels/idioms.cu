// Right code that synchronises in unusual ways, most of it NVIDIA's. No check may object to it.
// All run on 4 blocks of 128 threads, with x = 0, 1, 2, ... and y and flags zero.
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <cuda/atomic>
#include <cuda/barrier>

namespace cg = cooperative_groups;

#define KERNEL(name) extern "C" __global__ void name(const int* x, int* y, int* flags)
#define T int(threadIdx.x)
#define I int(blockIdx.x * blockDim.x + threadIdx.x)

KERNEL(tiles_of_two_warps) {
  const auto tile = cg::tiled_partition<64>(cg::this_thread_block());
  const int sum = cg::reduce(tile, x[I], cg::plus<int>());
  y[I] = sum + cg::inclusive_scan(tile, x[I]);
}

KERNEL(coalesced_threads) {
  if (T % 3) return;
  const auto group = cg::coalesced_threads();
  y[I] = cg::reduce(group, float(x[I]), cg::plus<float>()) + cg::exclusive_scan(group, x[I]);
}

KERNEL(tiles_of_eight) {
  __shared__ int cells[128];
  const auto tile = cg::tiled_partition<8>(cg::this_thread_block());
  cells[T] = x[I];
  tile.sync();
  y[I] = cells[T ^ 7];
}

KERNEL(copy_and_wait) {
  __shared__ alignas(16) int cells[128];
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  if (T == 0) init(&barrier, 128);
  __syncthreads();
  cuda::memcpy_async(cg::this_thread_block(), cells, x + I - T, cuda::aligned_size_t<16>(sizeof cells), barrier);
  barrier.arrive_and_wait();
  y[I] = cells[127 - T];
}

KERNEL(cub_collectives) {
  using Sort = cub::BlockRadixSort<int, 128, 1>;
  __shared__ union {
    cub::BlockReduce<int, 128>::TempStorage reduce;
    cub::BlockScan<int, 128>::TempStorage scan;
    Sort::TempStorage sort;
  } storage;
  int prefix, keys[1] = {127 - x[T]};
  const int sum = cub::BlockReduce<int, 128>(storage.reduce).Sum(x[I], 100);
  __syncthreads();
  cub::BlockScan<int, 128>(storage.scan).ExclusiveSum(x[I], prefix);
  __syncthreads();
  Sort(storage.sort).Sort(keys, 0, 8);
  y[I] = (T ? 0 : sum) + prefix + keys[0];
}

KERNEL(cub_raking) {
  using Scan = cub::BlockScan<int, 128, cub::BLOCK_SCAN_RAKING_MEMOIZE>;
  using Reduce = cub::WarpReduce<int, 24>;
  __shared__ Scan::TempStorage scan;
  __shared__ Reduce::TempStorage reduce;
  int prefix;
  Scan(scan).InclusiveSum(x[I], prefix);
  const int sum = T < 24 ? Reduce(reduce).Sum(x[I]) : 0;
  y[I] = prefix + (T ? 0 : sum);
}

KERNEL(chain_of_blocks) {
  if (blockIdx.x && T == 0) {
    cuda::atomic_ref<int, cuda::thread_scope_device>(flags[blockIdx.x - 1]).wait(0, cuda::memory_order_acquire);
  }
  __syncthreads();
  y[I] = x[I] + (blockIdx.x ? y[127 - T] : 0);  // the first block's, known through all between
  __syncthreads();
  if (T == 0) cuda::atomic_ref<int, cuda::thread_scope_device>(flags[blockIdx.x]).store(1, cuda::memory_order_release);
}

KERNEL(lock_in_shared_memory) {
  __shared__ int lock, sum;
  if (T == 0) lock = sum = 0;
  __syncthreads();
  if (T % 16 == 0) {
    while (atomicCAS(&lock, 0, 1)) {}
    __threadfence_block();
    sum += x[I];
    __threadfence_block();
    atomicExch(&lock, 0);
  }
  __syncthreads();
  y[I] = sum;
}

KERNEL(compare_and_swap_loop) {
  int old = *y, assumed;
  do {
    assumed = old;
    old = atomicCAS(y, assumed, max(assumed, 511 - x[I]));
  } while (old != assumed);
}

KERNEL(sums_of_halves) {
  atomicAdd(reinterpret_cast<__nv_bfloat162*>(y), __floats2bfloat162_rn(1, x[I] % 2 ? 0.25f : 0));
  atomicAdd(reinterpret_cast<__half2*>(y + 1), __floats2half2_rn(1, -0.5f));
  atomicAdd(reinterpret_cast<__nv_bfloat16*>(y + 2), __float2bfloat16(2));
}

KERNEL(roles_at_a_named_barrier) {
  __shared__ int s[64];
  if (T < 64) {
    s[T] = x[I];
    asm volatile("bar.sync 15;  // the producers" ::: "memory");
  } else {
    asm volatile("bar.sync 15;  // the consumers" ::: "memory");
    y[I] = s[T - 64];
  }
}

KERNEL(one_value_from_all) {
  if (x[I] % 5 == 0) *y = 1;
}
