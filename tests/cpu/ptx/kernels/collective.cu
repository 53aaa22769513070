// Kernels whose threads work together through shared memory, shuffles and atomics.
#define KERNEL extern "C" __global__ void
constexpr unsigned ALL = 0xffffffff;

__device__ int global_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

KERNEL tree_reduction(const float* x, float* sums, int n) {
  extern __shared__ float partial[];
  float sum = 0;
  for (int i = global_index(); i < n; i += gridDim.x * blockDim.x) sum += x[i];
  partial[threadIdx.x] = sum;
  for (int half = blockDim.x / 2; half; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
  }
  if (threadIdx.x == 0) sums[blockIdx.x] = partial[0];
}

KERNEL shuffle_reduction(const int* x, long long* total, int n) {
  long long sum = global_index() < n ? x[global_index()] : 0;
  for (int step = 16; step; step /= 2) sum += __shfl_down_sync(ALL, sum, step);
  if (threadIdx.x % 32 == 0) atomicAdd((unsigned long long*)total, sum);
}

KERNEL block_scan(const float* x, float* y) {
  __shared__ float buffers[2][128];
  int t = threadIdx.x, side = 0;
  buffers[0][t] = x[global_index()];
  for (int step = 1; step < 128; step *= 2, side ^= 1) {
    __syncthreads();
    buffers[side ^ 1][t] = t >= step ? buffers[side][t] + buffers[side][t - step] : buffers[side][t];
  }
  y[global_index()] = buffers[side][t];
}

// Each block waits for the running total of the one before it.
KERNEL chained_scan(const int* x, int* y, volatile int* totals, volatile int* ready) {
  int value = x[global_index()] % 100;
  for (int step = 1; step < 32; step *= 2) {
    int below = __shfl_up_sync(ALL, value, step);
    if (threadIdx.x >= step) value += below;
  }
  int before = 0;
  if (threadIdx.x == 31) {
    if (blockIdx.x) {
      while (!ready[blockIdx.x - 1]) {}
      before = totals[blockIdx.x - 1];
    }
    totals[blockIdx.x] = before + value;
    __threadfence();
    ready[blockIdx.x] = 1;
  }
  y[global_index()] = value + __shfl_sync(ALL, before, 31);
}

KERNEL histogram(const unsigned char* x, unsigned* bins, int n) {
  __shared__ unsigned counts[64];
  if (threadIdx.x < 64) counts[threadIdx.x] = 0;
  __syncthreads();
  for (int i = global_index(); i < n; i += gridDim.x * blockDim.x) atomicAdd(&counts[x[i] % 64], 1);
  __syncthreads();
  if (threadIdx.x < 64) atomicAdd(&bins[threadIdx.x], counts[threadIdx.x]);
}

KERNEL transpose(const short* x, short* y, int rows, int columns) {
  __shared__ short tile[16][17];
  int row = blockIdx.y * 16 + threadIdx.y, column = blockIdx.x * 16 + threadIdx.x;
  if (row < rows && column < columns) tile[threadIdx.y][threadIdx.x] = x[row * columns + column];
  __syncthreads();
  row = blockIdx.y * 16 + threadIdx.x, column = blockIdx.x * 16 + threadIdx.y;
  if (row < rows && column < columns) y[column * rows + row] = tile[threadIdx.x][threadIdx.y];
}

KERNEL softmax(const float* x, float* y, int columns) {
  x += blockIdx.x * columns, y += blockIdx.x * columns;
  float largest = -3e38f, sum = 0;
  for (int i = threadIdx.x; i < columns; i += 32) largest = fmaxf(largest, x[i]);
  for (int step = 16; step; step /= 2) largest = fmaxf(largest, __shfl_xor_sync(ALL, largest, step));
  for (int i = threadIdx.x; i < columns; i += 32) sum += expf(x[i] - largest);
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(ALL, sum, step);
  for (int i = threadIdx.x; i < columns; i += 32) y[i] = expf(x[i] - largest) / sum;
}

KERNEL bitonic_sort(int* x) {
  __shared__ int keys[64];
  int t = threadIdx.x;
  keys[t] = x[global_index()];
  for (int size = 2; size <= 64; size *= 2)
    for (int step = size / 2; step; step /= 2) {
      __syncthreads();
      int other = t ^ step;
      if (other > t && (keys[t] > keys[other]) == ((t & size) == 0)) {
        int kept = keys[t];
        keys[t] = keys[other];
        keys[other] = kept;
      }
    }
  __syncthreads();
  x[global_index()] = keys[t];
}

KERNEL compaction(const int* x, int* kept, int* count) {
  int value = x[global_index()], lane = threadIdx.x % 32, start = 0;
  unsigned keeping = __ballot_sync(ALL, value % 3 == 0);
  if (value % 3) return;
  int leader = __ffs(keeping) - 1;
  if (lane == leader) start = atomicAdd(count, __popc(keeping));
  kept[__shfl_sync(keeping, start, leader) + __popc(keeping & ((1u << lane) - 1))] = value;
}

KERNEL spin_lock(int* lock, volatile int* total) {
  while (atomicCAS(lock, 0, 1)) {}
  *total = *total + global_index();
  __threadfence();
  atomicExch(lock, 0);
}

KERNEL atomic_mix(const int* x, int* slots, float* sums, unsigned* tickets) {
  int value = x[global_index()], slot = value & 3;
  atomicMax(&slots[slot], value);
  atomicXor(&slots[4 + slot], value);
  atomicInc((unsigned*)&slots[8 + slot], 10);
  atomicAdd(&sums[slot], float(value % 16));
  for (int seen = slots[12], wanted; wanted = seen, (seen = atomicCAS(&slots[12], wanted, wanted + slot)) != wanted;) {}
  tickets[atomicAdd(&slots[13], 1)] += 1;
}

// One warp fills a buffer for the other, round after round.
KERNEL named_barriers(const int* x, int* y) {
  __shared__ int buffer[32];
  int lane = threadIdx.x % 32;
  unsigned sum = 0;
  for (int round = 0; round < 4; ++round) {
    if (threadIdx.x < 32) {
      buffer[lane] = x[(blockIdx.x * 4 + round) * 32 + lane];
      asm volatile("bar.arrive 1, 64; bar.sync 2, 64;" ::: "memory");
    } else {
      asm volatile("bar.sync 1, 64;" ::: "memory");
      sum = sum * 3 + buffer[31 - lane];
      asm volatile("bar.arrive 2, 64;" ::: "memory");
    }
  }
  if (threadIdx.x >= 32) y[blockIdx.x * 32 + lane] = sum;
}

KERNEL divergent_warp_sync(const int* x, int* y) {
  __shared__ int exchanged[64];
  int t = threadIdx.x, value = x[global_index()];
  if (value & 1) {
    exchanged[t] = value / 3;
    __syncwarp();
    y[global_index()] = exchanged[t ^ 5];
  } else {
    exchanged[t] = ~value;
    __syncwarp();
    y[global_index()] = exchanged[t ^ 9] ^ 1;
  }
}

// The lanes meet although each branch has a shuffle and a vote of its own.
KERNEL divergent_shuffles(const int* x, int* y) {
  int value = x[global_index()];
  if (value & 4) y[global_index()] = __shfl_xor_sync(ALL, value / 5, 3) ^ __ballot_sync(ALL, value & 1);
  else atomicSub(&y[global_index()], __shfl_xor_sync(ALL, ~value, 17) & __ballot_sync(ALL, value > 0));
}

// Blocks go round a different number of times, and the last warp leaves before the first barrier.
KERNEL uneven_barriers(const int* x, int* y) {
  __shared__ int ring[64];
  if (threadIdx.x >= 64) return;
  int t = threadIdx.x, value = x[global_index()] % 1000;
  for (int round = 0; round <= blockIdx.x; ++round) {
    ring[t] = value;
    int odd = __syncthreads_count(value & 1);
    value = ring[(t + 37) % 64] + odd;
    __syncthreads();
  }
  y[blockIdx.x * 64 + t] = value;
}

KERNEL tiled_product(const float* a, const float* b, float* c, int n) {
  __shared__ float left[8][8], right[8][8];
  int row = blockIdx.y * 8 + threadIdx.y, column = blockIdx.x * 8 + threadIdx.x;
  float sum = 0;
  for (int k = 0; k < n; k += 8) {
    left[threadIdx.y][threadIdx.x] = a[row * n + k + threadIdx.x];
    right[threadIdx.y][threadIdx.x] = b[(k + threadIdx.y) * n + column];
    __syncthreads();
    for (int i = 0; i < 8; ++i) sum = fmaf(left[threadIdx.y][i], right[i][threadIdx.x], sum);
    __syncthreads();
  }
  c[row * n + column] = sum;
}
