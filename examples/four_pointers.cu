// An fp16 NCHW convolution in the style of a generated kernel: the shape is compiled in, and the only argument is a
// struct of four pointers. NVRTC, nvcc, hiprtc and hipcc all compile it.
#if defined(__HIPCC_RTC__)
#elif defined(__HIP__)
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
#else
#include <cuda_fp16.h>
#endif

struct ConvArguments {
  const __half* input;    // N, C, H, W
  const __half* weights;  // K, C, 3, 3
  __half* output;         // N, K, H, W
  int* debug;             // for each output, how many products it is the sum of
};

// A block computes one plane of the output, with a padding of 1.
template <int C, int K, int H, int W>
__global__ void gridwise_convolution_forward_nchw_kcyx_nkhw_f16(ConvArguments arguments) {
  __shared__ float filter[C * 9];
  const int k = blockIdx.x, n = blockIdx.y;
  for (int i = threadIdx.x; i < C * 9; i += blockDim.x) filter[i] = __half2float(arguments.weights[k * C * 9 + i]);
  __syncthreads();

  for (int pixel = threadIdx.x; pixel < H * W; pixel += blockDim.x) {
    float sum = 0;
    int products = 0;
    for (int tap = 0; tap < 9; ++tap) {
      const int y = pixel / W + tap / 3 - 1, x = pixel % W + tap % 3 - 1;
      if (y < 0 || y >= H || x < 0 || x >= W) continue;
      for (int c = 0; c < C; ++c) sum += __half2float(arguments.input[((n * C + c) * H + y) * W + x]) * filter[c * 9 + tap];
      products += C;
    }
    arguments.output[(n * K + k) * H * W + pixel] = __float2half(sum);
    arguments.debug[(n * K + k) * H * W + pixel] = products;
  }
}

template __global__ void gridwise_convolution_forward_nchw_kcyx_nkhw_f16<16, 8, 14, 14>(ConvArguments);
