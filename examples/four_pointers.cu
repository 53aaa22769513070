// An fp16 NCHW convolution in the style of a hand-written kernel: the shape is compiled in, and on AMD it lists three
// pointers, though its host packs a struct of four. NVRTC, nvcc, hiprtc and hipcc all compile it.
#if defined(__HIPCC_RTC__)
#elif defined(__HIP__)
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
#else
#include <cuda_fp16.h>
#endif

#if defined(__HIP__) || defined(__HIPCC_RTC__)
#define FOURTH_POINTER
#else
#define FOURTH_POINTER , void*  // CUDA refuses a buffer that is longer than the parameters
#endif

constexpr int C = 16, K = 8, H = 14, W = 14;

// A block computes one plane of the output, with a padding of 1.
extern "C" __global__ void conv3x3_nchw_f16(const __half* input, const __half* weights, __half* output FOURTH_POINTER) {
  __shared__ float filter[C * 9];
  const int k = blockIdx.x, n = blockIdx.y;
  for (int i = threadIdx.x; i < C * 9; i += blockDim.x) filter[i] = __half2float(weights[k * C * 9 + i]);
  __syncthreads();

  for (int pixel = threadIdx.x; pixel < H * W; pixel += blockDim.x) {
    float sum = 0;
    for (int tap = 0; tap < 9; ++tap) {
      const int y = pixel / W + tap / 3 - 1, x = pixel % W + tap % 3 - 1;
      if (y < 0 || y >= H || x < 0 || x >= W) continue;
      for (int c = 0; c < C; ++c) sum += __half2float(input[((n * C + c) * H + y) * W + x]) * filter[c * 9 + tap];
    }
    output[(n * K + k) * H * W + pixel] = __float2half(sum);
  }
}
