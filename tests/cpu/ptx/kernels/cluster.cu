// Distributed shared memory in clusters of 2 x 2 blocks of 32 threads. Each thread gives 12 words.
#include <cooperative_groups.h>

namespace cg = cooperative_groups;

__device__ unsigned near(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ unsigned in_block(const void* pointer, unsigned rank) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(near(pointer)), "r"(rank));
  return address;
}

#define COUNTED ".mbarrier::complete_tx::bytes"

extern "C" __global__ void __cluster_dims__(2, 2, 1) neighbours(const unsigned* x, unsigned* y) {
  __shared__ alignas(16) unsigned own[32], sent[64], added[32], copied[32], reduced[32], broadcast[32], total;
  __shared__ unsigned long long barrier;
  const auto cluster = cg::this_cluster();
  const unsigned t = threadIdx.x, block = blockIdx.y * gridDim.x + blockIdx.x;
  const unsigned rank = cluster.block_rank(), next = (rank + 1) % 4, listens = 0b1011 >> rank & 1;
  own[t] = added[t] = reduced[t] = x[32 * block + t], broadcast[t] = 0;
  if (t == 0) {
    total = 0;
    asm volatile("mbarrier.init.shared.b64 [%0], 2;" ::"r"(near(&barrier)) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(near(&barrier)), "r"(128 * (5 + listens)));
  }
  asm volatile("fence.proxy.async;" ::: "memory");
  cluster.sync();

  const unsigned done = in_block(&barrier, next);
  atomicAdd(cluster.map_shared_rank(&total, t % 4), own[t]);
  asm volatile("st.async.weak.shared::cluster" COUNTED ".v2.b32 [%0], {%1, %2}, [%3];" ::"r"(in_block(sent + 2 * t, next)),
               "r"(own[t]), "r"(rank), "r"(done));
  asm volatile("red.async.relaxed.cluster.shared::cluster" COUNTED ".add.u32 [%0], %1, [%2];" ::"r"(in_block(added + t, next)),
               "r"(own[t]), "r"(done));
  if (t == 0) {
    asm volatile("cp.async.bulk.shared::cluster.shared::cta" COUNTED " [%0], [%1], 128, [%2];" ::"r"(in_block(copied, next)),
                 "r"(near(own)), "r"(done));
    asm volatile("cp.reduce.async.bulk.shared::cluster.shared::cta" COUNTED ".xor.b32 [%0], [%1], 128, [%2];"
                 ::"r"(in_block(reduced, next)), "r"(near(own)), "r"(done));
    asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(done) : "memory");
  }
  if (t == 0 && rank == 2) {
    asm volatile("cp.async.bulk.shared::cluster.global" COUNTED ".multicast::cluster [%0], [%1], 128, [%2], %3;"
                 ::"r"(near(broadcast)), "l"(x + 32 * block), "r"(near(&barrier)), "h"((unsigned short)0b1011));
  }
  for (int over = 0, tries = 0; !over && tries < 5000; ++tries) {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%1], 0, 10000; selp.s32 %0, 1, 0, p;}"
                 : "=r"(over) : "r"(near(&barrier)) : "memory");
  }
  cluster.sync();

  const unsigned* theirs = cluster.map_shared_rank(own, t % 4);
  const dim3 within = cluster.block_index(), place = cg::this_grid().cluster_index(), count = cg::this_grid().dim_clusters();
  const unsigned words[] = {sent[2 * t], sent[2 * t + 1], added[t], copied[t], reduced[t], broadcast[t], total, theirs[t],
                            cluster.query_shared_rank(theirs), within.x + 10 * within.y + 100 * cluster.num_blocks(),
                            place.x + 10 * place.y, count.x + 10 * count.y + 100 * cluster.dim_blocks().y};
  for (int k = 0; k < 12; ++k) y[12 * (32 * block + t) + k] = words[k];
  cluster.sync();
}
