import cupy as cp
import numpy as np

SOURCE = 'extern "C" __global__ void scale(float a, float* x, int n) { if (threadIdx.x < n) x[threadIdx.x] *= a; }'
scale, x = cp.RawKernel(SOURCE, "scale"), cp.ones(32, "float32")
scale((1,), (32,), (np.float32(2), x, np.int32(32)))
scale((1,), (32,), (np.float32(2), x, np.float32(30)))
scale((1,), (32,), (2.5, x, np.int32(32)))
scale((1,), (32,), (np.float32(2), np.uint64(0x7F1234567800), np.int32(32)))
