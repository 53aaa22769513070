// Built with -G, where the toolkit's functions are real calls and every struct lives in local memory.
#define KERNEL(name) extern "C" __global__ void name(int* y)

struct Partly {
  unsigned kind : 3, size : 13;
  long long unused[2];
  int value;
};

__device__ Partly make(int value) {
  Partly made;
  made.size = 2, made.value = value;
  return made;
}

__device__ void count(int* y, int at) {
  atomicAdd(y + at, 1);  // counts
}

KERNEL(copies_a_struct) {
  Partly first = make(threadIdx.x), second;
  second = first;
  y[threadIdx.x] = second.value * second.size;
}

KERNEL(swaps_in_a_loop) {
  int old = *y, assumed;
  do {
    assumed = old;
    old = atomicCAS(y, assumed, assumed + 1);
  } while (old != assumed);
}

KERNEL(stores_what_was_never_set) {
  Partly made;
  made.value = 1;
  y[threadIdx.x] = reinterpret_cast<int*>(&made)[2];  // stores
}

KERNEL(counts_too_far) {
  count(y, 0);
  count(y, threadIdx.x + 1);  // overruns
}

KERNEL(zeroes_while_counting) {
  count(y, 0);  // races
  if (threadIdx.x == 0) y[0] = 0;  // zeroes
}
