// Kernels for gallery.py. Each has a right twin, <false>, and one with a planted fault, <true>.
#include <cuda_fp16.h>

constexpr int BLOCK = 128;

__device__ int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

template <bool OFF_BY_ONE>
__global__ void scale(float a, const float* x, float* y, int n) {
  int i = thread_index();
  if (OFF_BY_ONE ? i <= n : i < n) y[i] = a * x[i];
}

template <bool BEFORE_START>
__global__ void reverse(const float* x, float* y, int n) {
  int i = thread_index();
  if (i < n) y[n - i - (BEFORE_START ? 2 : 1)] = x[i];
}

template <bool CLOBBER_INPUT>
__global__ void rectify(const float* x, float* y, int n) {
  int i = thread_index();
  if (i >= n) return;
  y[i] = fmaxf(x[i], 0.0f);
  if (CLOBBER_INPUT) const_cast<float*>(x)[i] = y[i];
}

template <bool NO_BARRIER>
__global__ void reverse_blocks(const float* x, float* y) {
  __shared__ float tile[BLOCK];
  float value = x[thread_index()];
  // Uneven work, as real kernels have, lets the warps drift apart.
  for (int step = 0; step < 2 * (threadIdx.x / 32); ++step) value = fmaxf(value, x[blockIdx.x * BLOCK + step] - 100);
  tile[threadIdx.x] = value;
  if (!NO_BARRIER) __syncthreads();
  y[thread_index()] = tile[BLOCK - 1 - threadIdx.x];
}

template <bool ADD_TO_OUTPUT, bool FORGET_DIVISION>
__global__ void row_means(const float* x, float* y, int rows, int columns) {
  int row = thread_index();
  if (row >= rows) return;
  float sum = ADD_TO_OUTPUT ? y[row] : 0.0f;
  for (int column = 0; column < columns; ++column) sum += x[row * columns + column];
  y[row] = FORGET_DIVISION ? sum : sum / columns;
}

template <bool NO_MAXIMUM>
__global__ void softmax(const float* x, float* y, int rows, int columns) {
  int row = thread_index();
  if (row >= rows) return;
  x += row * columns;
  float top = 0.0f, sum = 0.0f;
  for (int column = 0; !NO_MAXIMUM && column < columns; ++column) top = fmaxf(top, x[column]);
  for (int column = 0; column < columns; ++column) sum += expf(x[column] - top);
  for (int column = 0; column < columns; ++column) y[row * columns + column] = expf(x[column] - top) / sum;
}

template <bool HALF_SUMS>
__global__ void gemm_fp16(const __half* a, const __half* b, __half* c, int m, int n, int k) {
  int row = thread_index() / n, column = thread_index() % n;
  if (row >= m) return;
  float sum = 0.0f;
  for (int i = 0; i < k; ++i) {
    sum += __half2float(a[row * k + i]) * __half2float(b[i * n + column]);
    if (HALF_SUMS) sum = __half2float(__float2half(sum));
  }
  c[row * n + column] = __float2half(sum);
}

__device__ float to_tf32(float value) {
  constexpr unsigned DROPPED = (1u << 13) - 1;
  return __uint_as_float((__float_as_uint(value) + DROPPED / 2 + 1) & ~DROPPED);
}

template <bool TF32, bool COLUMN_MAJOR>
__global__ void gemm_fp32(const float* a, const float* b, float* c, int m, int n, int k) {
  int row = thread_index() / n, column = thread_index() % n;
  if (row >= m) return;
  float sum = 0.0f;
  for (int i = 0; i < k; ++i) {
    float left = a[row * k + i], right = b[i * n + column];
    sum += TF32 ? to_tf32(left) * to_tf32(right) : left * right;
  }
  c[COLUMN_MAJOR ? column * m + row : row * n + column] = sum;
}

// A 3 x 3 depthwise convolution with zero padding.
template <bool CLAMP_EDGES, bool WRONG_LAST_FILTER>
__global__ void depthwise(const float* x, const float* w, float* y, int channels, int size) {
  int i = thread_index(), channel = i / (size * size), row = i / size % size, column = i % size;
  if (channel >= channels) return;
  int filter = WRONG_LAST_FILTER ? channel % (channels - 1) : channel;
  float sum = 0.0f;
  for (int tap = 0; tap < 9; ++tap) {
    int h = row + tap / 3 - 1, v = column + tap % 3 - 1;
    if (CLAMP_EDGES) h = min(max(h, 0), size - 1), v = min(max(v, 0), size - 1);
    if (h >= 0 && h < size && v >= 0 && v < size) sum += x[(channel * size + h) * size + v] * w[filter * 9 + tap];
  }
  y[i] = sum;
}

// Waits for a flag, but gives up by itself, so that it never holds a GPU for long.
__global__ void wait_for_flag(const volatile int* flag, int* done, unsigned long long patience_ns) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (*flag == 0 && now - start < patience_ns);
  *done = 1;
}
