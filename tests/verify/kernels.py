"""Kernels for the tests of guards, captures and tuning."""

import functools

import numpy as np

import rawconv as rc

N = 300
SAXPY = "float a, const float* x, float* y, int n"
JOB = "struct Job { const float* source; int n; float* targets[2]; }; Job job"
MAPPED = "struct Tile { CUtensorMap map; int n; }; Tile tile, float* y"

SOURCE = r"""
#ifndef MISTAKE
#define MISTAKE 0
#endif
#define KERNEL extern "C" __global__ void
#define EACH(n) int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < (n))

KERNEL saxpy(float a, const float* x, float* y, int n) { EACH(n) y[i] += a * x[i] + (i == 7 ? MISTAKE : 0); }
KERNEL copy(const float* x, float* y, int n, int from, int to) { EACH(n) y[i * to] = x[i * from]; }
KERNEL copy_bytes(const char* x, char* y, int n) { EACH(n) y[i] = x[i]; }
KERNEL peek(const float* x, float* y, int at) { y[0] = x[at] * 0.0f; }
KERNEL distance(const char* x, const char* y, long long* out) { out[0] = y - x; out[1] = (long long)x % 256; }
KERNEL sum_range(const float* begin, const float* end, float* y) { for (*y = 0; begin < end; ++begin) *y += *begin; }

struct Job { const float* source; int n; float* targets[2]; };
KERNEL fan_out(Job job) { EACH(job.n) { job.targets[0][i] = job.source[i]; job.targets[1][i] = -job.source[i]; } }

__constant__ float factors[2];
KERNEL affine(const float* x, float* y, int n) { EACH(n) y[i] = x[i] * factors[0] + factors[1]; }

__device__ int tickets;
KERNEL take_ticket(int* y) { *y = ++tickets; }

// A tensor map starts with its array's address, so this follows one on devices that have no TMA too.
struct alignas(64) Map { const float* base; unsigned long long rest[15]; };
struct Tile { Map map; int n; };
KERNEL through_map(const __grid_constant__ Tile tile, float* y) { EACH(tile.n) y[i] = tile.map.base[i]; }
"""


@functools.cache
def code(mistake=0):
    return rc.compile(SOURCE, target="sm_80", defines={"MISTAKE": mistake})


def launcher(module, name, prototype=None, threads=N):
    return module.kernel(name, prototype).launcher(-(-threads // 128), 128 if threads > 1 else 1)


def integers(count=N, seed=0):
    return np.random.default_rng(seed).integers(1, 100, count).astype("float32")
