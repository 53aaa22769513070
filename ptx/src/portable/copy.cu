// Copies between any two strided arrays, converting the type. A tile passes through shared memory, so that a
// transposition reads and writes contiguously.
#include "common/divisor.h"
#include "common/elements.h"
#include "portable/arguments.h"

namespace rc {

constexpr int kThreads = 256, kTileBits = 11, kTile = 1 << kTileBits, kTurns = kTile / kThreads;
constexpr int kBanks = 32;
constexpr u32 kF64 = kI32 + 1, kI64 = kI32 + 2;  // sources only, and only for an fp32 target

static_assert(kTile % kThreads == 0, "every thread moves the same number of elements");

// The part of the arrays that a block covers.
struct Patch {
  i64 source, target;
  u32 near_count, far_count;
};

RC_DEVICE i64 enter_axis(Patch& patch, const CopyAxis& axis, u32& block, u32 bits) {
  const i64 first = i64(peel(block, axis.blocks)) << bits;
  patch.source += first * axis.source_pitch;
  patch.target += first * axis.target_pitch;
  return axis.extent - first;
}

RC_DEVICE Patch patch_of(const CopyShape& shape, u32 block) {
  Patch patch = {};
  patch.near_count = u32(lesser<i64>(kTile, enter_axis(patch, shape.near, block, shape.near_bits)));
  patch.far_count = u32(lesser<i64>(kTile, enter_axis(patch, shape.far, block, kTileBits - shape.near_bits)));
  RC_UNROLL for (const CopyAxis& axis : shape.rest) enter_axis(patch, axis, block, 0);
  return patch;
}

RC_DEVICE u32 skewed(u32 index) { return index + index / kBanks; }

template <class Raw>
RC_DEVICE void read_patch(u32* tile, const void* source, const CopyShape& shape, const Patch& patch) {
  const u32 far_bits = kTileBits - shape.near_bits;
  u32 places[kTurns];
  Raw values[kTurns];
  RC_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
    const u32 i = turn * kThreads + thread_index();
    const u32 near = shape.transposes ? i >> far_bits : i & ((1 << shape.near_bits) - 1);
    const u32 far = shape.transposes ? i & ((1 << far_bits) - 1) : i >> shape.near_bits;
    places[turn] = skewed((far << shape.near_bits) + near);
    // Past the edge the last element is read again, so that no branch comes between the loads.
    const i64 offset = lesser(near, patch.near_count - 1) * shape.near.source_pitch +
                       lesser(far, patch.far_count - 1) * shape.far.source_pitch;
    values[turn] = static_cast<const Raw*>(source)[patch.source + offset];
  }
  RC_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
    if constexpr (sizeof(Raw) == 8) tile[places[turn]] = bit_cast<u32>(f32(values[turn]));
    else tile[places[turn]] = values[turn];
  }
}

RC_DEVICE u32 converted(u32 bits, u32 from, u32 to) {
  f32 value = bit_cast<f32>(bits);
  if (from == kF16) value = to_float(f16{u16(bits)});
  if (from == kBf16) value = to_float(bf16{u16(bits)});
  if (from == kI8) value = f32(i8(bits));
  if (from == kI32) value = f32(i32(bits));
  if (to == kF16) return from_float<f16>(value).bits;
  if (to == kBf16) return from_float<bf16>(value).bits;
  if (to == kI8) return from_float<i8>(value);
  return to == kI32 ? from_float<i32>(value) : bit_cast<u32>(value);
}

RC_KERNEL(kThreads, 4) RC_NAME(const void* source, void* target, CopyShape shape, u32 first_block) {
  RC_SHARED u32 tile[kTile + kTile / kBanks];
  const Patch patch = patch_of(shape, first_block + block_x());

  // Read in the source's order.
  if (shape.source_type == kF64) read_patch<double>(tile, source, shape, patch);
  else if (shape.source_type == kI64) read_patch<i64>(tile, source, shape, patch);
  else if (size_of(shape.source_type) == 4) read_patch<u32>(tile, source, shape, patch);
  else if (size_of(shape.source_type) == 2) read_patch<u16>(tile, source, shape, patch);
  else read_patch<u8>(tile, source, shape, patch);
  sync_block();

  // Convert, and write in the target's order.
  const u32 size = size_of(shape.target_type);
  RC_ROLLED for (u32 i = thread_index(); i < kTile; i += kThreads) {
    const u32 near = i & ((1 << shape.near_bits) - 1), far = i >> shape.near_bits;
    if (near >= patch.near_count || far >= patch.far_count) continue;
    u32 bits = tile[skewed(i)];
    if (shape.source_type != shape.target_type) bits = converted(bits, shape.source_type, shape.target_type);
    const i64 offset = patch.target + near * shape.near.target_pitch + far * shape.far.target_pitch;
    if (size == 4) static_cast<u32*>(target)[offset] = bits;
    else if (size == 2) static_cast<u16*>(target)[offset] = u16(bits);
    else static_cast<u8*>(target)[offset] = u8(bits);
  }
}

}  // namespace rc
