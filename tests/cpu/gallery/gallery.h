// Each kernel has one mistake, which FIXED repairs. The comment before it gives the finding's kind and the mistake.
// All run on 2 blocks of 128 threads. x has 4096 floats, y and flags are zero, and n is 128.
#pragma once

struct alignas(64) CUtensorMap {
  unsigned long long opaque[16];
};

#define PARAMETERS const float *x, float *y, int *flags, int n, const __grid_constant__ CUtensorMap map
#define BUG(name) extern "C" __global__ void name(PARAMETERS)
#define CLUSTER_BUG(name) extern "C" __global__ void __cluster_dims__(2, 1, 1) name(PARAMETERS)
#define t int(threadIdx.x)
#define i int(blockIdx.x * blockDim.x + threadIdx.x)

constexpr unsigned kAll = ~0u;

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

struct Barrier {
  unsigned long long state;

  // By the first thread; the whole block may use it afterwards.
  __device__ void start(int arrivals) {
    if (t == 0) init(arrivals);
    asm volatile("fence.proxy.async;" ::: "memory");
    __syncthreads();
  }
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  __device__ void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
  __device__ void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // It gives up in the end, so that a mistake cannot hang a GPU.
  __device__ void wait(int parity) {
    int done = 0;
#pragma unroll 1
    for (int tries = 0; !done && tries < 5000; ++tries) {
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2, 10000; selp.s32 %0, 1, 0, p;}"
                   : "=r"(done)
                   : "r"(shared_address(this)), "r"(parity)
                   : "memory");
    }
  }
};
