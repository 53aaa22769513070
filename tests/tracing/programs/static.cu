#include <cstdio>
#include <vector>
#include <cooperative_groups.h>
struct Job {
  int n;
  const float* in;
  float* out;
};
__constant__ float weights[4];
__device__ float* hidden;
__device__ int calls;
__global__ void by_struct(Job j) {
  int i = threadIdx.x;
  if (i < j.n) j.out[i] = j.in[i] * weights[i % 4];
  if (!i) calls++;
}
__global__ void by_table(float** t, int n) {
  t[1][threadIdx.x] += t[0][threadIdx.x];
  if (!threadIdx.x) t[2] = t[0] + 1;
}
__global__ void by_variable() { hidden[threadIdx.x] += 1; }
__global__ void by_range(float* b, float* e) {
  for (float* p = b + threadIdx.x; p < e; p += blockDim.x) *p += 2;
}
__global__ void by_texture(cudaTextureObject_t t, float* y) { y[threadIdx.x] = tex1Dfetch<float>(t, threadIdx.x) + 5; }
__global__ void __cluster_dims__(2) clustered(float* y) {
  y[blockIdx.x] += cooperative_groups::this_cluster().block_rank();
}
__global__ void prints(float* y) {
  printf("y %g\n", y[1]);
  y[0] = 9;
}
int main() {
  float *x, *y, **t, w[4] = {1, 2, 3, 4};
  std::vector<float> h(128, 1.5f);
  cudaMalloc(&x, 512);
  cudaMalloc(&y, 512);
  cudaMalloc(&t, 24);
  cudaMemcpy(x, h.data(), 512, cudaMemcpyHostToDevice);
  cudaMemcpyToSymbol(weights, w, 16);
  cudaMemcpyToSymbol(hidden, &y, 8);
  float* table[3] = {x, y, 0};
  cudaMemcpy(t, table, 24, cudaMemcpyHostToDevice);
  by_struct<<<1, 128>>>({128, x, y});
  by_table<<<1, 128>>>(t, 128);
  by_variable<<<1, 128>>>();
  by_range<<<1, 32>>>(x, x + 128);
  cudaResourceDesc r = {};
  r.resType = cudaResourceTypeLinear;
  r.res.linear = {x, cudaCreateChannelDesc<float>(), 512};
  cudaTextureDesc d = {};
  cudaTextureObject_t tex;
  cudaCreateTextureObject(&tex, &r, &d, 0);
  by_texture<<<1, 128>>>(tex, y);
  clustered<<<4, 1>>>(y);
  prints<<<1, 1>>>(y);
  cudaStream_t s;
  cudaStreamCreate(&s);
  float* z;
  cudaMallocAsync(&z, 512, s);
  by_range<<<1, 32, 0, s>>>(z, z + 128);
  cudaMemcpy(h.data(), y, 512, cudaMemcpyDeviceToHost);
  printf("%g %g %s\n", h[0], h[3], cudaGetErrorName(cudaGetLastError()));
  return 7;
}
