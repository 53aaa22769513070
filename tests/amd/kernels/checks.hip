// Small kernels that are right or wrong according to an argument.
#include "common.h"

constexpr u32 kThreads = 256;

KERNEL void read_at(const i32* in, i32* out, i64 index) { out[thread_x()] = in[thread_x() == 3 ? index : 0]; }

KERNEL void read_uniform(const i32* __restrict__ in, i32* __restrict__ out, i64 index) { out[thread_x()] = in[index]; }

KERNEL void write_at(const i32*, i32* out, i64 index) { out[index + thread_x()] = 1; }

// Each thread takes the value of the one `distance` further on, twice. Bit n of `barriers` keeps barrier n.
KERNEL void rotate(i32* values, u32 distance, u32 barriers) {
  SHARED i32 lds[kThreads];
  i32* mine = values + block_x() * kThreads + thread_x();
  volatile auto* cells = (__attribute__((address_space(3))) i32*)lds;
  cells[thread_x()] = *mine;
  if (barriers & 1) barrier();
  i32 value = cells[thread_x() ^ distance];
  if (barriers & 2) barrier();
  cells[thread_x()] = value + 1;
  barrier();
  *mine = cells[thread_x() ^ distance];
}

// Each thread writes one byte, and each word is shared by four waves. A narrower mask makes them share bytes.
KERNEL void write_bytes(u8* out, u32 mask) {
  SHARED u8 lds[kThreads];
  lds[(thread_x() * 4 + thread_x() / 64) & mask] = thread_x();
  barrier();
  out[thread_x()] = lds[thread_x()];
}

KERNEL void spin(volatile i32* flag) {
  while (!*flag) {}
}

// Lanes, waves and workgroups all take different paths, and some waves leave before the barrier.
KERNEL void collatz(u32* steps, u32 count) {
  SHARED u32 most;
  const u32 i = block_x() * kThreads + thread_x();
  if (thread_x() == 0) most = 0;
  barrier();
  if (i >= count) return;
  u32 taken = 0;
  for (u64 n = i + 1; n != 1; ++taken) n = n % 2 ? 3 * n + 1 : n / 2;
  __hip_atomic_fetch_max(&most, taken, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
  barrier();
  steps[i] = 1000 * most + taken;
}

KERNEL void coordinates(u32* out) {
  const u32 x = thread_x(), y = __builtin_amdgcn_workitem_id_y(), z = __builtin_amdgcn_workitem_id_z();
  const u32 block = block_x() + 2 * __builtin_amdgcn_workgroup_id_y() + 6 * __builtin_amdgcn_workgroup_id_z();
  const u32 width = __builtin_amdgcn_workgroup_size_x(), height = __builtin_amdgcn_workgroup_size_y();
  const u32 i = ((block * __builtin_amdgcn_workgroup_size_z() + z) * height + y) * width + x;
  out[i] = i;
}

// The compiler has no instruction for these, so each is a plain load and a loop of compare-and-swap.
KERNEL void nand_everywhere(u32* out) {
  SHARED u32 cell;
  if (thread_x() == 0) cell = 0;
  barrier();
  __scoped_atomic_fetch_nand(&cell, ~0u, __ATOMIC_RELAXED, __MEMORY_SCOPE_WRKGRP);
  barrier();
  if (thread_x() == 0) out[1 + block_x()] = cell;
  __scoped_atomic_fetch_nand(out, ~0u, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}

// A call, a stack that is indexed at run time, and a pointer that may be to any of three kinds of memory.
__attribute__((device, noinline)) i32 fetch(const i32* from, u32 index) { return from[index]; }

KERNEL void through_any_pointer(i32* values) {
  SHARED i32 lds[kThreads];
  i32 stack[24];
  for (u32 i = 0; i < 24; ++i) stack[i] = 2000 + 24 * thread_x() + i;
  lds[thread_x()] = 1000 + thread_x();
  barrier();
  const u32 kind = thread_x() % 3;
  values[kThreads + thread_x()] = fetch(kind == 0 ? values : kind == 1 ? lds : stack, thread_x() % 24);
}

KERNEL void count_in_bytes(u8* counts, u32 bins) {
  __scoped_atomic_fetch_add(counts + thread_x() % bins, u8(1), __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}
