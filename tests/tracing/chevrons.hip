// A program that launches with <<<>>>. It declares the little of HIP that it uses, so that it needs no headers.
struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
extern "C" {
int __hipPushCallConfiguration(dim3 grid, dim3 block, unsigned long shared = 0, void *stream = 0);
int hipLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **args, unsigned long shared, void *stream);
int hipMalloc(void *address, unsigned long size);
int hipMemcpyHtoD(void *to, void *from, unsigned long size);
int hipMemcpyDtoH(void *to, void *from, unsigned long size);
int hipGetLastError();
int hipStreamCreate(void **stream);
int hipStreamSynchronize(void *stream);
int hipStreamBeginCapture(void *stream, int mode);
int hipStreamEndCapture(void *stream, void **graph);
int hipGraphInstantiateWithFlags(void **executable, void *graph, unsigned long long flags);
int hipGraphLaunch(void *executable, void *stream);
int printf(const char *, ...);
}

__attribute__((global)) void scale(float a, float *x, int n) {
  int i = __builtin_amdgcn_workitem_id_x();
  if (i < n) x[i] *= a;
}

#ifndef __HIP_DEVICE_COMPILE__
int main() {
  float values[2] = {1, 2}, *x;
  void *stream, *graph, *executable;
  hipMalloc(&x, sizeof values);
  hipMemcpyHtoD(x, values, sizeof values);
  scale<<<1, 64, 16>>>(2.5f, x, 2);
  scale<<<1, 5000>>>(1, x, 2);
  int error = hipGetLastError();
  hipStreamCreate(&stream);
  hipStreamBeginCapture(stream, 0);
  scale<<<1, 32, 0, stream>>>(2, x, 1);
  hipStreamEndCapture(stream, &graph);
  hipGraphInstantiateWithFlags(&executable, graph, 0);
  hipGraphLaunch(executable, stream);
  hipStreamSynchronize(stream);
  hipMemcpyDtoH(values, x, sizeof values);
  printf("%g %g, error %d\n", values[0], values[1], error);
}
#endif
