__device__ float gain = 1;
struct Job {
  int n;
  float** rows;
  float* sums;
};
__global__ void scale(float a, float* x, int n) {
  if (threadIdx.x < n) x[threadIdx.x] *= a * gain;
}
__global__ void gather(Job job) {
  if (threadIdx.x < job.n) job.sums[threadIdx.x] = *job.rows[threadIdx.x]++;
}
__global__ void sample(unsigned long long texture) {}
