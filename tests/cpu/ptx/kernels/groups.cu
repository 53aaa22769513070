// Cooperative groups, with a barrier across the whole grid; and barriers in shared memory.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda_awbarrier_primitives.h>
#include <cuda_pipeline_primitives.h>
namespace cg = cooperative_groups;

extern "C" __global__ void grid_barrier(int* x, int* y) {
  cg::grid_group grid = cg::this_grid();
  auto tile = cg::tiled_partition<8>(cg::this_thread_block());
  int i = grid.thread_rank();
  for (int round = 0; round < 2; ++round) {
    y[i] = cg::reduce(tile, x[i] % 1000, cg::plus<int>()) + tile.thread_rank();
    grid.sync();
    x[i] = y[grid.size() - 1 - i];
    grid.sync();
  }
  y[i] = cg::reduce(cg::tiled_partition<64>(cg::this_thread_block()), x[i], cg::greater<int>());
}

__device__ void arrive_and_wait(__mbarrier_t* barrier) {
  __mbarrier_token_t token = __mbarrier_arrive(barrier);
  while (!__mbarrier_test_wait(barrier, token)) {}
}

extern "C" __global__ void barrier_pipeline(const int* x, unsigned* y) {
  __shared__ int staged[64];
  __shared__ __mbarrier_t barrier;
  int t = threadIdx.x;
  if (t == 0) __mbarrier_init(&barrier, 64);
  __syncthreads();
  unsigned hash = 0;
  for (int round = 0; round < 6; ++round) {
    __pipeline_memcpy_async(&staged[t], &x[(blockIdx.x * 6 + round) * 64 + t], 4);
    __pipeline_arrive_on(&barrier);
    if (t % 3) arrive_and_wait(&barrier);
    else hash ^= round, arrive_and_wait(&barrier), hash *= 7;
    hash = hash * 5 + staged[63 - t];
    arrive_and_wait(&barrier);
  }
  y[blockIdx.x * 64 + t] = hash;
}
