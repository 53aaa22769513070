// Kernels with one mistake each. `fixed` removes it, where that shows that the checker does not cry wolf.
#define KERNEL extern "C" __global__ void

KERNEL shifted_copy(const float* from, float* to, long long read_shift, long long write_shift) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float value = from[i + read_shift];  // the read
  to[i + write_shift] = value;
}

struct Pair {
  int* first;
  int* second;
};
KERNEL through_struct(int index, Pair pair) { pair.second[index] = *pair.first; }

KERNEL wide_read(const char* from, float4* to, int offset) { *to = *(const float4*)(from + offset); }

KERNEL shared_index(int* out, int index) {
  extern __shared__ int dynamic[];
  dynamic[index + int(threadIdx.x)] = 1;
  __syncthreads();
  *out = dynamic[0];
}

KERNEL local_index(int* out, int index) {
  volatile int own[4] = {};
  *out = own[index];
}

__device__ int counters[4];
__constant__ int limits[4];
KERNEL variable_index(int index) { atomicAdd(&counters[index], limits[0]); }
KERNEL write_through(int* pointer) { *pointer = limits[1]; }

KERNEL read_after_write(int* out, bool fixed) {
  __shared__ int cells[64];
  cells[threadIdx.x] = threadIdx.x;  // the first access
  if (fixed) __syncthreads();
  out[threadIdx.x] = cells[63 - threadIdx.x];  // the second access
}

KERNEL write_after_read(int* out, bool fixed) {
  __shared__ int cells[64];
#pragma unroll 1
  for (int round = 0; round < 2; ++round) {
    cells[threadIdx.x] = round + threadIdx.x;
    __syncthreads();
    out[threadIdx.x] += cells[63 - threadIdx.x];
    if (fixed) __syncthreads();
  }
}

KERNEL write_after_broadcast(int* out, bool fixed) {
  __shared__ int cell;
  if (threadIdx.x == 0) cell = *out;
  __syncthreads();
  out[threadIdx.x + 1] = cell;
  if (fixed) __syncthreads();
  if (threadIdx.x == 63) cell = 1;  // the last of the readers
  __syncthreads();
  *out = cell;
}

KERNEL write_with_write(int* out, bool fixed) {
  __shared__ int cell;
  cell = fixed ? blockIdx.x : threadIdx.x;
  __syncthreads();
  *out = cell;
}

KERNEL write_after_write(int* out, bool fixed) {
  __shared__ int cells[64];
  cells[threadIdx.x] = 7;
  asm volatile("" ::: "memory");
  cells[63 - threadIdx.x] = fixed ? 7 : 8;
  __syncthreads();
  *out = cells[*out & 1];
}

KERNEL within_a_warp(int* out, bool fixed) {
  __shared__ int cells[64];
  cells[threadIdx.x] = threadIdx.x;
  if (fixed) __syncwarp();
  out[threadIdx.x] = cells[threadIdx.x ^ 1];
}

KERNEL across_warps(int* out, bool fixed) {
  __shared__ int cells[64];
  cells[threadIdx.x] = threadIdx.x;
  __syncwarp();
  out[threadIdx.x] = cells[threadIdx.x ^ (fixed ? 16 : 32)];
}

KERNEL overlapping_widths(int* out, bool fixed) {
  __shared__ int cells[64];
  cells[threadIdx.x] = threadIdx.x;
  asm volatile("" ::: "memory");
  out[threadIdx.x] = ((char*)cells)[(4 * threadIdx.x + (fixed ? 3 : 4)) % 256];
}

KERNEL in_one_block_only(int* out, bool fixed) {
  __shared__ int cells[64];
  cells[threadIdx.x] = threadIdx.x;
  if (fixed || blockIdx.x != 2) __syncthreads();
  out[threadIdx.x] = cells[63 - threadIdx.x];
}

KERNEL atomic_after_write(int* out, bool fixed) {
  __shared__ int total;
  if (threadIdx.x == 0) total = 0;
  if (fixed) __syncthreads();
  atomicAdd(&total, 1);
  __syncthreads();
  *out = total;
}

KERNEL read_after_atomic(int* out, bool fixed) {
  __shared__ int total;
  if (threadIdx.x == 0) total = 0;
  __syncthreads();
  atomicAdd(&total, 1);
  if (fixed) __syncthreads();
  if (threadIdx.x == 63) *out = total;  // the last to add
}

__device__ void start_copy(int* to, const int* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group;" ::"l"(__cvta_generic_to_shared(to)), "l"(from)
               : "memory");
}

KERNEL copy_not_awaited(int* out, bool fixed) {
  __shared__ int cells[2][64];
  start_copy(&cells[0][threadIdx.x], out);
  start_copy(&cells[1][threadIdx.x], out);
  asm volatile("cp.async.wait_group 1;" ::: "memory");
  __syncthreads();
  out[threadIdx.x + 1] = cells[!fixed][threadIdx.x];
}

KERNEL barrier_before_wait(int* out, bool fixed) {
  __shared__ int cells[64];
  start_copy(&cells[threadIdx.x], out);
  __syncthreads();
  asm volatile("cp.async.wait_all;" ::: "memory");
  if (fixed) __syncthreads();
  out[threadIdx.x + 1] = cells[63 - threadIdx.x];
}

KERNEL barrier_in_each_branch(int* out, bool fixed) {
  if (threadIdx.x < (fixed ? 32 : 16)) asm volatile("bar.sync 0; // one");
  else asm volatile("bar.sync 0; // other");
}

KERNEL different_barriers(int* out, bool fixed) { asm volatile("bar.sync %0;" ::"r"(fixed ? 1 : threadIdx.x / 32)); }

KERNEL barrier_of_too_many(int* out, bool fixed) { asm volatile("bar.sync 1, %0;" ::"r"(fixed ? 64 : 96)); }

KERNEL shuffle_of_absent_lanes(int* out, bool fixed) {
  if (threadIdx.x < 16) out[threadIdx.x] = __shfl_xor_sync(fixed ? 0xffff : ~0u, threadIdx.x, 1);
  __syncthreads();
}

KERNEL endless(volatile int* flag) {
  while (!*flag) {}  // the loop
}

__device__ __noinline__ int bottomless(volatile int* depth) { return *depth ? 0 : bottomless(depth) ^ *depth; }
KERNEL overflow(int* out) { *out = bottomless(out); }

KERNEL asserting(int limit) { assert(threadIdx.x < limit); }

KERNEL trapping() {
  if (blockIdx.y == 1 && threadIdx.z == 2) __trap();
}

KERNEL printing() {
  if (threadIdx.x < 2) printf("%d|%5.2f|%-4s|%llx|%c|%*u|%%\n", -1 - threadIdx.x, 1.5, "ab", 1ull << 40, 'z', 3, 7);
}
