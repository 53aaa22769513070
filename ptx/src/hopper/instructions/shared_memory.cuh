// Reading and writing shared memory by address.
#pragma once
#include "common/platform.h"

namespace rc {

constexpr int kChunk = 16;  // bytes that a swizzle moves as one, and that a thread can load at once

// TMA's swizzle for rows of `Row` bytes: the same chunk of any 8 consecutive rows lies in different banks.
template <int Row> RC_DEVICE u32 swizzled(u32 address) { return address ^ (address >> 3 & (Row - kChunk)); }

template <class T> RC_DEVICE T& shared_at(u32 address) { return *static_cast<T*>(__cvta_shared_to_generic(address)); }

template <int Bytes>
using Bits =
    Choose<Bytes == 16, uint4, Choose<Bytes == 8, uint2, Choose<Bytes == 4, u32, Choose<Bytes == 2, u16, u8>>>>;

RC_DEVICE void store_chunk_if(bool wanted, u32 address, uint4 chunk) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared.v4.b32 [%1], {%2, %3, %4, %5};}" ::"r"(u32(wanted)),
               "r"(address), "r"(chunk.x), "r"(chunk.y), "r"(chunk.z), "r"(chunk.w)
               : "memory");
}

RC_DEVICE void cp_async_chunk(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

RC_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Ordinary stores reach wgmma's own reads of shared memory only through this fence.
RC_DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Four 8 x 8 matrices of 16-bit values. Each lane gives the address of one row.
RC_DEVICE void ldmatrix(u32 (&to)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

RC_DEVICE void ldmatrix_trans(u32 (&to)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

RC_DEVICE void stmatrix(u32 row, const u32 (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(from[0]),
               "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

RC_DEVICE void stmatrix_trans(u32 row, const u32 (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(from[0]),
               "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

}  // namespace rc
