// Kernels whose threads work alone: control flow, functions, structs and the address spaces.
#define KERNEL extern "C" __global__ void

__device__ int global_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

KERNEL saxpy(float a, const float* x, float* y, int n) {
  int i = global_index();
  if (i < n) y[i] = fmaf(a, x[i], y[i]);
}

__constant__ float taps[3] = {0.25f, -0.6f, 0.125f};

KERNEL stencil(const float* x, float* y, int n) {
  int column = global_index(), row = blockIdx.y * blockDim.y + threadIdx.y, plane = blockIdx.z * blockDim.z + threadIdx.z;
  if (min(column, min(row, plane)) < 1 || max(column, max(row, plane)) > n - 2) return;
  int centre = (plane * n + row) * n + column;
  float sum = 0;
  for (int tap = 0; tap < 3; ++tap)
    sum = fmaf(taps[tap], x[centre + tap - 1] + x[centre + (tap - 1) * n] + x[centre + (tap - 1) * n * n], sum);
  y[centre] = sum;
}

struct Particle {
  float4 position;
  double mass;
  short charge;
  char kind;
};
struct Forces {
  signed char sign;
  double drag;
  float pull[3];
};

__device__ __noinline__ Particle pushed(Particle particle, const Forces& forces) {
  particle.position.x = fmaf(forces.pull[particle.kind & 1], forces.sign, particle.position.y);
  particle.mass = fma(particle.mass, forces.drag, double(particle.charge));
  particle.kind += forces.sign;
  return particle;
}

KERNEL structs(const float* x, Forces forces, double* y) {
  int i = global_index();
  Particle particle = pushed({((const float4*)x)[i], x[i], short(i * 999), char(i)}, forces);
  y[i] = particle.position.x + particle.position.w + particle.mass + particle.kind;
}

KERNEL mandelbrot(int* steps) {
  double re = global_index() / 12.0 - 2, im = blockIdx.y / 8.0, x = 0, y = 0;
  int step = 0;
  for (; step < 40 && fma(x, x, y * y) < 4; ++step) {
    double next = fma(x, x, fma(-y, y, re));
    y = fma(2 * x, y, im), x = next;
  }
  steps[blockIdx.y * 32 + global_index()] = step;
}

KERNEL nested_loops(const unsigned* x, unsigned* y) {
  unsigned value = x[global_index()], hash = 0;
  for (int outer = 0; outer < value % 5; ++outer) {
    for (unsigned n = (value >> outer) % 27 + 1; n != 1; n = n & 1 ? 3 * n + 1 : n / 2) {
      if (n % 7 == 0) continue;
      if (n > 100) break;
      if (n == 11 && outer == 2) goto done;
      switch (n % 6) {
        case 0: hash += n; break;
        case 1: hash ^= value;
        case 2: hash *= 31; break;
        case 4: hash = __brev(hash); break;
        default: hash -= outer;
      }
    }
  }
done:
  y[global_index()] = hash;
}

__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }

KERNEL recursion(int* y) { y[global_index()] = fibonacci(global_index() % 9); }

__device__ int third(int value) { return value / 3; }
__device__ int inverted(int value) { return ~value; }
__device__ int (*operations[3])(int) = {third, inverted, fibonacci};

struct Shape {
  __device__ virtual int area(int side) const { return side * side; }
};
struct Triangle : Shape {
  __device__ int area(int side) const override { return side * (side + 1) / 2; }
};

KERNEL indirect_calls(const int* x, int* y) {
  int i = global_index();
  Shape square;
  Triangle triangle;
  const Shape* shape = x[i] & 16 ? &square : &triangle;
  y[i] = shape->area(operations[i % 3](x[i] & 7));
}

KERNEL local_sort(const int* x, int* medians) {
  int sorted[7];
  for (int count = 0; count < 7; ++count) {
    int value = x[global_index() * 7 + count], place = count;
    for (; place && sorted[place - 1] > value; --place) sorted[place] = sorted[place - 1];
    sorted[place] = value;
  }
  medians[global_index()] = sorted[3];
}

__device__ int counters[64] = {5, 6, 7};

__device__ __noinline__ int bump(int* where, int amount) { return *where += amount; }

KERNEL generic_pointers(int* x, int* y) {
  __shared__ int in_shared[64];
  int t = threadIdx.x, in_local[2] = {t, -t};
  in_shared[t] = 100 * t;
  int* places[] = {&in_shared[t], &in_local[t & 1], &x[t], &counters[t]};
  y[t] = bump(places[t / 2 % 4], t) ^ in_shared[t] ^ in_local[1];
  counters[t] = t < 3 ? t + 5 : 0;
}

KERNEL wide_integers(const unsigned long long* x, unsigned long long* y) {
  unsigned long long a = x[global_index()], b = x[global_index() ^ 1] >> global_index() % 60 | 1;
  y[global_index()] = __umul64hi(a, b) + a / b + (long long)a % (long long)b + __clzll(b) + (a << 17 | a >> 47);
}

KERNEL binary_search(const float* sorted, int n, const float* x, short* places) {
  int low = 0, high = n;
  while (low < high) {
    int middle = (low + high) / 2;
    if (sorted[middle] < x[global_index()]) low = middle + 1;
    else high = middle;
  }
  places[global_index()] = low;
}

KERNEL float_library(const float* x, float* y) {
  float v = x[global_index()];
  float results[] = {sinf(v * 1e6f), cosf(v), tanhf(v), erff(v), logf(fabsf(v)), powf(2.5f, v), atan2f(v, 0.3f), cbrtf(v)};
  for (int i = 0; i < 8; ++i) y[global_index() * 8 + i] = results[i];
}

KERNEL double_library(const float* x, double* y) {
  double v = x[global_index()];
  double results[] = {sin(v * 1e12), exp(v), log(fabs(v)), pow(2.5, v), erfc(v), fmod(v, 0.3), sqrt(fabs(v)), rint(v * 9)};
  for (int i = 0; i < 8; ++i) y[global_index() * 8 + i] = results[i];
}

KERNEL byte_intrinsics(const unsigned* x, unsigned* y) {
  unsigned a = x[global_index()], b = x[global_index() ^ 3];
  unsigned results[] = {__vaddus4(a, b),  __vabsdiffu4(a, b), __vmaxs2(a, b),   __vcmpgts4(a, b),
                        __vsadu4(a, b),   __vavgs2(a, b),     __vsubss4(a, b),  __byte_perm(a, b, a),
                        __dp4a(a, b, 1u), __vnegss2(a),       __vhaddu4(a, b),  __funnelshift_l(a, b, b)};
  for (int i = 0; i < 12; ++i) y[global_index() * 12 + i] = results[i];
}

KERNEL device_heap(int* y) {
  int* own = (int*)malloc(4 * (threadIdx.x + 1));
  for (int i = 0; i <= threadIdx.x; ++i) own[i] = i * i;
  y[threadIdx.x] = own[threadIdx.x / 2];
  free(own);
}
