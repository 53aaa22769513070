// Half precision and tensor cores.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>
#define KERNEL extern "C" __global__ void
using namespace nvcuda;

KERNEL half_pairs(const __half2* x, __half2* y) {
  __half2 a = x[threadIdx.x], b = x[threadIdx.x ^ 1];
  y[threadIdx.x] = __hmax2(__hfma2(a, b, __lowhigh2highlow(a)), __hmul2_rn(__hgt2(a, b), __habs2(b)));
  atomicAdd(&y[64], __hlt2(a, b));
}

KERNEL bfloat_pairs(const float2* x, __nv_bfloat162* y) {
  __nv_bfloat162 a = __float22bfloat162_rn(x[threadIdx.x]), b = __float22bfloat162_rn(x[threadIdx.x ^ 1]);
  y[threadIdx.x] = __hfma2_relu(a, b, __hadd2_rn(a, __hneg2(b)));
}

// C (16 x 32) = A (16 x depth) * B (depth x 32): a warp for each 8 columns, two stages of cp.async, zeros past the end.
KERNEL pipelined_mma(const __half* a, const __half* b, float* c, int depth) {
  __shared__ __align__(16) __half left[2][16][16], right[2][16][32];
  int t = threadIdx.x, lane = t % 32, warp = t / 32;
  a += blockIdx.x * 16 * depth, c += blockIdx.x * 16 * 32;
  auto address = [](const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); };
  auto fetch = [&](int k) {
    bool is_left = t < 32;
    int row = is_left ? t / 2 : (t - 32) / 4, column = is_left ? t % 2 * 8 : t % 4 * 8;
    const __half* to = is_left ? &left[k / 16 % 2][row][column] : &right[k / 16 % 2][row % 16][column];
    const __half* from = is_left ? &a[row * depth + k + column] : &b[(k + row) * 32 + column];
    int length = k + (is_left ? column : row) < depth ? 16 : 0;
    if (t < 96) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address(to)), "l"(from), "r"(length));
    asm volatile("cp.async.commit_group;");
  };
  float sums[4] = {};
  fetch(0);
  for (int k = 0; k < depth; k += 16) {
    fetch(k + 16);
    asm volatile("cp.async.wait_group 1;");
    __syncthreads();
    unsigned x[4], y[2];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(address(&left[k / 16 % 2][lane % 16][lane / 16 * 8])));
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(y[0]), "=r"(y[1])
                 : "r"(address(&right[k / 16 % 2][lane % 16][warp * 8])));
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]));
    __syncthreads();
  }
  for (int i = 0; i < 4; ++i) c[(lane / 4 + i / 2 * 8) * 32 + warp * 8 + lane % 4 * 2 + i % 2] = sums[i];
}

// D = A * B + C, from matrices of pitch 32, staged through shared memory on the way out.
template <int M, int N, int K, typename Element, typename Sum, typename LayoutA, typename LayoutB, typename Stored>
__device__ void wmma_product(const Stored* a, const Stored* b, Sum* c, wmma::layout_t layout) {
  __shared__ __align__(32) Sum staged[32 * 32];
  wmma::fragment<wmma::matrix_a, M, N, K, Element, LayoutA> left;
  wmma::fragment<wmma::matrix_b, M, N, K, Element, LayoutB> right;
  wmma::fragment<wmma::accumulator, M, N, K, Sum> sums;
  wmma::load_matrix_sync(left, a, 32);
  wmma::load_matrix_sync(right, b, 32);
  wmma::load_matrix_sync(sums, c, 32, layout);
  wmma::mma_sync(sums, left, right, sums);
  wmma::store_matrix_sync(staged, sums, N, wmma::mem_row_major);
  __syncwarp();
  for (int i = threadIdx.x; i < M * N; i += 32) c[i] = staged[i];
}

using Row = wmma::row_major;
using Column = wmma::col_major;

KERNEL wmma_half(const __half* a, const __half* b, float* c) {
  wmma_product<16, 16, 16, __half, float, Row, Row>(a, b, c, wmma::mem_row_major);
}
KERNEL wmma_half_sums(const __half* a, const __half* b, __half* c) {
  wmma_product<32, 8, 16, __half, __half, Column, Column>(a, b, c, wmma::mem_col_major);
}
KERNEL wmma_int8(const signed char* a, const signed char* b, int* c) {
  wmma_product<8, 32, 16, signed char, int, Column, Row>(a, b, c, wmma::mem_row_major);
}
KERNEL wmma_tf32(const float* a, const float* b, float* c) {
  wmma_product<16, 16, 8, wmma::precision::tf32, float, Row, Column>(a, b, c, wmma::mem_col_major);
}
KERNEL wmma_double(const double* a, const double* b, double* c) {
  wmma_product<8, 8, 4, double, double, Row, Column>(a, b, c, wmma::mem_row_major);
}
