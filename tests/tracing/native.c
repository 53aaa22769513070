#include <cuda.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>

int main(void) {
  static char ptx[1 << 16];
  if (!fread(ptx, 1, sizeof ptx - 1, fopen(getenv("KERNELS"), "rb"))) return 1;
  CUlibrary library;
  CUkernel kernel;
  CUdeviceptr x;
  float a = 3, values[2] = {1, 2};
  int n = 2;
  cuInit(0);
  cuLibraryLoadData(&library, ptx, NULL, NULL, 0, NULL, NULL, 0);
  cuLibraryGetKernel(&kernel, library, "_Z5scalefPfi");
  cuMemAlloc(&x, sizeof values);
  cuMemcpyHtoD(x, values, sizeof values);
  CUlaunchAttribute cluster = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {2, 1, 1}};
  CUlaunchConfig config = {2, 3, 4, 5, 6, 7, 8, (CUstream)0x90000, &cluster, 1};
  cuLaunchKernelEx(&config, (CUfunction)kernel, (void *[]){&a, &x, &n}, NULL);
  cuLaunchCooperativeKernel((CUfunction)kernel, 1, 1, 1, 32, 1, 1, 0, NULL, (void *[]){&a, &x, &n});
  cuMemcpyDtoH(values, x, sizeof values);
  printf("%g %g in the locale %s\n", values[0], values[1], setlocale(LC_CTYPE, NULL));
  return 7;
}
