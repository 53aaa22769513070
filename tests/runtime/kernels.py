SAXPY = "float a, const float* x, float* y, int n"
STRUCTS = """
struct Inner { short code; double weight; };
struct Params { char flag; const float* x; int shape[3]; Inner inner; float2 pair; float* y; };
"""
COMMON = (
    STRUCTS
    + """
__device__ int counter;
__constant__ float table[4] = {1, 2, 3, 4};

extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}
extern "C" __global__ void put(long long* out, long long index, long long value) { out[index] = value; }
extern "C" __global__ void geometry(unsigned* out) {
  out[0] = gridDim.x; out[1] = gridDim.y; out[2] = gridDim.z;
  out[3] = blockDim.x; out[4] = blockDim.y; out[5] = blockDim.z;
}
extern "C" __global__ void count() { atomicAdd(&counter, 1); }
extern "C" __global__ void look_up(float* out) { out[threadIdx.x] = table[threadIdx.x]; }
extern "C" __global__ void __launch_bounds__(64) bounded(int* out) { *out = 1; }
extern "C" __global__ void unpack(int before, Params p, char after) {
  float values[] = {float(before), float(p.flag), p.x[1], float(p.shape[2]), float(p.inner.code), float(p.inner.weight),
                    p.pair.y, float(after)};
  for (int i = 0; i < 8; i++) p.y[i] = values[i];
}
extern "C" __global__ void stage(int* out, int last) {
  __shared__ int fixed[4096];
  extern __shared__ int dynamic[];
  if (threadIdx.x == 0) { fixed[last % 4096] = 20; dynamic[last] = 22; }
  __syncthreads();
  if (threadIdx.x == 1) *out = fixed[last % 4096] + dynamic[last];
}
namespace demo {
__global__ void scale(double* x, unsigned char factor) { x[threadIdx.x] *= factor; }
}
"""
)

# Spins for `cycles`, then writes: a reader that is not ordered after it sees the old value.
SLOW_PUT = """
extern "C" __global__ void slow_put(float* out, const float* in, long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {}
  out[threadIdx.x] = in[threadIdx.x] + 1;
}
"""
SLOW = 20_000_000
