// Moving runs of bytes between global and shared memory 16 at a time, whatever their alignment.
// The trick is that a run lies in shared memory at an address congruent to its global one, modulo 16.
#pragma once
#include "direct/sizes.h"

namespace rc {

constexpr int kChunk = 16;

extern __shared__ __align__(128) char shared_bytes[];

template <class T> RC_DEVICE T& shared_at(int offset) { return *reinterpret_cast<T*>(shared_bytes + offset); }

RC_DEVICE int misalignment(const void* address) { return int(reinterpret_cast<u64>(address)) & (kChunk - 1); }

// Keeps the first `bytes` of the aligned chunk at `source`, and fills the rest with zeros. Unless `bytes` is 0 the
// hardware reads the whole chunk, so all of it must lie inside the tensor.
RC_DEVICE void fetch_chunk(int offset, const char* source, int bytes) {
  const u32 target = u32(__cvta_generic_to_shared(shared_bytes)) + offset;
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes) : "memory");
}

// The same, slowly, for a chunk that may reach past the tensor's end.
RC_DEVICE void copy_last_chunk(int offset, const char* source, int bytes) {
  RC_ROLLED for (int at = 0; at < kChunk; ++at) shared_at<char>(offset + at) = at < bytes ? source[at] : 0;
}

// Starts copying `count` elements into shared memory, with what precedes them in their first chunk.
// At least a warp of `threads` take part.
template <class T> RC_DEVICE void fetch_run(int offset, const T* run, int count, int thread, int threads) {
  const int lead = offset & (kChunk - 1), end = lead + count * sizeof(T);
  const char* source = reinterpret_cast<const char*>(run) - lead;
  const int tail = end & -kChunk;
  RC_ROLLED for (int at = thread * kChunk; at < tail; at += threads * kChunk) {
    fetch_chunk(offset - lead + at, source + at, kChunk);
  }
  const int at = tail + thread * sizeof(T);
  if (at < end) shared_at<T>(offset - lead + at) = *reinterpret_cast<const T*>(source + at);
}

RC_DEVICE void await_chunks() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  sync_block();
}

// Copies `count` elements out of shared memory. At least a warp of `threads` take part, each with its own `thread`.
template <class T> RC_DEVICE void store_run(T* run, int offset, int count, int thread, int threads) {
  constexpr int kSize = sizeof(T);
  char* target = reinterpret_cast<char*>(run);
  const int bytes = count * kSize;
  const int head = lesser(-offset & (kChunk - 1), bytes);
  const int tail = head + ((bytes - head) & -kChunk);
  RC_ROLLED for (int at = head + thread * kChunk; at < tail; at += threads * kChunk) {
    *reinterpret_cast<uint4*>(target + at) = shared_at<uint4>(offset + at);
  }
  const bool in_head = thread < kChunk;
  const int at = in_head ? thread * kSize : tail + (thread - kChunk) * kSize;
  if (at < (in_head ? head : bytes)) *reinterpret_cast<T*>(target + at) = shared_at<T>(offset + at);
}

}  // namespace rc
