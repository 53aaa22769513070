// Mistakes with TMA, wgmma and clusters. `map` copies boxes of 128 floats of x.
#include "gallery.h"

constexpr int kBoxBytes = 128 * sizeof(float);

__device__ void load_box(float* to, const CUtensorMap& map, int box, Barrier& done) {
  asm volatile("cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2}], [%3];"
               :
               : "r"(shared_address(to)), "l"(&map), "r"(128 * box), "r"(shared_address(&done))
               : "memory");
}

__device__ void store_box(float* to, const float* from) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
               :
               : "l"(to), "r"(shared_address(from)), "n"(kBoxBytes)
               : "memory");
}

__device__ void await_reads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
__device__ void await_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }
__device__ void fence_proxy() { asm volatile("fence.proxy.async;" ::: "memory"); }
__device__ void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

template <typename T> __device__ T* in_other_block(T* own) {
  T* mapped;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(own), "r"(blockIdx.x ^ 1));
  return mapped;
}

// A tile of 64 x 8 floats, times its first 8 rows.
struct Product {
  float d[4] = {};

  __device__ void start(const float* tile, bool fenced = true) {
    if (fenced) asm volatile("wgmma.fence.sync.aligned;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])::"memory");
    const unsigned long long descriptor = shared_address(tile) >> 4 | 8ull << 16 | 16ull << 32;
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32 {%0, %1, %2, %3}, %4, %4, 1, 1, 1;"
        "wgmma.commit_group.sync.aligned;"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "l"(descriptor)
        : "memory");
  }
  template <int Open = 0> __device__ void wait() {
    asm volatile("wgmma.wait_group.sync.aligned %4;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "n"(Open) : "memory");
  }
  __device__ float sum() const { return d[0] + d[1] + d[2] + d[3]; }
};

__device__ void fill(float* tile, const float* x, bool fenced = true) {
  for (int k = t; k < 512; k += 128) tile[k] = x[k];
  if (fenced) fence_proxy();
  __syncthreads();
}

// async-race: Shared memory is read before its TMA copy has completed
BUG(tma_not_awaited) {
  __shared__ alignas(128) float s[128];
  __shared__ Barrier full;
  full.start(1);
  if (t == 0) full.expect(kBoxBytes), load_box(s, map, 0, full);
  __syncthreads();
  if (FIXED) full.wait(0);
  y[i] = s[t];
  full.wait(0);
}

// async-race: Only one thread waits for the TMA copy
BUG(one_thread_waits) {
  __shared__ alignas(128) float s[128];
  __shared__ Barrier full;
  full.start(1);
  if (t == 0) full.expect(kBoxBytes), load_box(s, map, 0, full), full.wait(0);
  if (FIXED) __syncthreads();
  y[i] = s[t];
}

// async-race: A stage is awaited on the other stage's barrier
BUG(wrong_stage) {
  __shared__ alignas(128) float s[2][128];
  __shared__ Barrier full[2];
  for (int stage = 0; stage < 2; ++stage) {
    full[stage].start(1);
    if (t == 0) full[stage].expect(kBoxBytes), load_box(s[stage], map, stage, full[stage]);
  }
  full[FIXED].wait(0);
  y[i] = s[1][t];
  full[!FIXED].wait(0);
}

// deadlock: The parity of a wait is never flipped
BUG(parity_not_flipped) {
  __shared__ alignas(128) float s[128];
  __shared__ Barrier full;
  full.start(1);
  for (int round = 0; round < 2; ++round) {
    if (t == 0) full.expect(kBoxBytes), load_box(s, map, round, full);
    full.wait(FIXED ? round : 0);
    y[i] += s[t];
    __syncthreads();
  }
  full.wait(1);
}

// shared-race: TMA refills a stage that threads are still reading
BUG(refilled_too_soon) {
  __shared__ alignas(128) float s[128];
  __shared__ Barrier full[2];
  full[0].start(1), full[1].start(1);
  for (int round = 0; round < 2; ++round) {
    if (t == 0) full[round].expect(kBoxBytes), load_box(s, map, round, full[round]);
    full[round].wait(0);
    y[i] += s[t];
    if (FIXED) __syncthreads();
  }
}

// byte-count: The barrier expects more bytes than come
BUG(too_many_bytes_expected) {
  __shared__ alignas(128) float s[128];
  __shared__ Barrier full;
  full.start(1);
  if (t == 0) full.expect(FIXED ? kBoxBytes : 2 * kBoxBytes), load_box(s, map, 0, full);
  full.wait(0);
  y[i] = s[t];
}

// byte-count: The barrier expects the bytes of one copy, and two come
BUG(too_few_bytes_expected) {
  __shared__ alignas(128) float s[2][128];
  __shared__ Barrier full;
  full.start(1);
  if (t == 0) full.expect(FIXED ? 2 * kBoxBytes : kBoxBytes), load_box(s[0], map, 0, full), load_box(s[1], map, 1, full);
  full.wait(0);
  y[i] = s[0][t] + s[1][t];
}

// proxy-fence: A bulk store of threads' writes with no proxy fence
BUG(store_with_no_fence) {
  __shared__ alignas(128) float s[128];
  s[t] = x[i];
  if (FIXED) fence_proxy();
  __syncthreads();
  if (t == 0) store_box(y + i, s), await_reads();
}

// async-race: The source of a bulk store is overwritten before its wait
BUG(source_overwritten) {
  __shared__ alignas(128) float s[128];
  for (int round = 0; round < 2; ++round) {
    s[t] = x[i + round];
    fence_proxy();
    __syncthreads();
    if (t == 0) store_box(y + 256 * round + i, s);
    if (t == 0 && (FIXED || round)) await_reads();
    __syncthreads();
  }
}

// async-race: A bulk store's result is read after `wait_group.read`
BUG(result_read_early) {
  __shared__ alignas(128) float s[128];
  s[t] = x[i];
  fence_proxy();
  __syncthreads();
  if (t == 0) store_box(y + 256 + i, s), FIXED ? await_stores() : await_reads();
  __syncthreads();
  y[i] = y[256 + i];
}

// async-race: The block exits while a bulk store reads its shared memory
BUG(exit_during_store) {
  __shared__ alignas(128) float s[128];
  s[t] = x[i];
  fence_proxy();
  __syncthreads();
  if (t == 0) store_box(y + i, s);
  if (t == 0 && FIXED) await_reads();
}

// proxy-fence: `wgmma` on threads' writes with no proxy fence
BUG(wgmma_with_no_fence) {
  __shared__ alignas(128) float s[512];
  Product product;
  fill(s, x, FIXED);
  product.start(s), product.wait();
  y[i] = product.sum();
}

// async-race: An operand is overwritten while `wgmma` reads it
BUG(operand_overwritten) {
  __shared__ alignas(128) float s[512];
  Product product;
  for (int round = 0; round < 2; ++round) {
    fill(s, x + round);
    product.start(s);
    if (FIXED) product.wait();
    __syncthreads();
  }
  product.wait();
  y[i] = product.sum();
}

// async-race: `wgmma.wait_group` leaves one group too many in flight
BUG(one_group_too_many) {
  __shared__ alignas(128) float s[2][512];
  Product product;
  for (int round = 0; round < 3; ++round) {
    fill(s[round % 2], x + round);
    product.start(s[round % 2]), product.wait<FIXED ? 1 : 2>();
    __syncthreads();
  }
  product.wait();
  y[i] = product.sum();
}

// accumulator: Accumulators are read before the wait
BUG(accumulator_read_early) {
  __shared__ alignas(128) float s[512];
  Product product;
  fill(s, x);
  product.start(s);
  if (FIXED) product.wait();
  y[i] = product.sum();
  product.wait();
}

// wgmma-fence: The first `wgmma` has no `wgmma.fence`
BUG(never_fenced) {
  __shared__ alignas(128) float s[512];
  Product product;
  fill(s, x);
  product.start(s, FIXED), product.wait();
  y[i] = product.sum();
}

// wgmma-fence: A loop scales the accumulators, and only its first turn has the fence
BUG(scaled_with_no_fence) {
  __shared__ alignas(128) float s[512];
  Product product;
  fill(s, x);
  product.start(s), product.wait();
  product.start(s, false), product.wait();  // which needs none
  for (int round = 0; round < n; round += 64) {
    for (float& sum : product.d) sum *= x[round];
    product.start(s, FIXED || !round), product.wait();
  }
  y[i] = product.sum();
}

// uninitialised: The tail of a tile that `wgmma` multiplies is not zeroed
BUG(tail_not_zeroed) {
  __shared__ alignas(128) float s[512];
  Product product;
  if (t < 100 || FIXED) s[t] = t < 100 ? x[t] : 0;
  fence_proxy();
  __syncthreads();
  product.start(s), product.wait();
  if (t < 32) y[i] = fmaxf(product.sum(), 0);  // the other warps' rows are padding
}

// uninitialised: `ldmatrix` reads a row that was not staged
BUG(row_not_staged) {
  __shared__ alignas(16) float s[2][32];
  if (t < (FIXED ? 32 : 28)) s[0][t] = x[t];
  __syncthreads();
  [[maybe_unused]] unsigned tile, padding;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(tile), "=r"(padding)
               : "r"(shared_address(&s[0][0] + t % 16 * 4))
               : "memory");
  y[i] += tile;
}

// uninitialised: A bulk store sends more than the threads wrote
BUG(store_of_unwritten) {
  __shared__ alignas(128) float s[128];
  if (t < n - !FIXED) s[t] = x[i];
  fence_proxy();
  __syncthreads();
  if (t == 0) store_box(y + i, s), await_reads();
}

// shared-overrun: A TMA box is larger than its array
BUG(box_too_large) {
  __shared__ alignas(128) float s[FIXED ? 128 : 96], next[128];
  __shared__ Barrier full;
  full.start(1);
  if (t == 0) full.expect(kBoxBytes), load_box(s, map, 0, full);
  full.wait(0);
  next[t] = s[t % 96];
  __syncthreads();
  y[i] = next[t ^ 1];
}

// shared-race: Another block's shared memory is read after only `__syncthreads`
CLUSTER_BUG(neighbour_not_awaited) {
  __shared__ float s[128];
  sync_cluster();
  s[t] = x[i];
  if (FIXED) sync_cluster();
  else __syncthreads();
  y[i] = in_other_block(s)[t];
  sync_cluster();
}

// exited-block: A block exits while another reads its shared memory
CLUSTER_BUG(neighbour_exits) {
  __shared__ float s[128];
  s[t] = x[i];
  sync_cluster();
  y[i] = in_other_block(s)[t];
  if (FIXED) sync_cluster();
}
