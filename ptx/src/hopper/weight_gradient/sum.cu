// Adds up the splits' parts of a weight gradient in a fixed order, rounds, and puts the taps innermost.
// A block takes a few units of 8 channels with all their taps, which are consecutive in the result.
#include "common/divisor.h"
#include "common/epilogue.h"
#include "hopper/instructions/sync.cuh"
#include "hopper/weight_gradient/arguments.h"

using namespace rc;

constexpr int kThreads = 256, kUnit = 8, kQuad = 4, kUnitQuads = kUnit / kQuad, kLoadsAtOnce = 4;

static_assert(MOST_QUADS * sizeof(float4) <= 48 * 1024, "a block's sums are in static shared memory");

// Splits `first`, `first + lanes` and so on.
RC_DEVICE float4 sum_of_lane(const float4* quad, int first, const SumShape& shape) {
  if (shape.splits == 1) return __ldcg(quad);
  float4 total = {};
  RC_ROLLED for (; first < shape.splits; first += kLoadsAtOnce * shape.lanes) {
    float4 parts[kLoadsAtOnce];
    RC_UNROLL for (int i = 0; i < kLoadsAtOnce; ++i) {
      const int split = first + i * shape.lanes;
      parts[i] = split < shape.splits ? __ldcg(quad + split * shape.split_quads) : float4{};
    }
    RC_UNROLL for (const float4& part : parts) {
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
  }
  return total;
}

// Adds the lanes, in the result's order. A thread takes `Count` neighbours, which needs whole units.
template <int Count>
RC_DEVICE void write_totals(const f32* sums, void* gradient, u32 first_unit, const SumShape& shape) {
  const u32 elements = shape.block_quads.value * kQuad, tap_pitch = shape.block_units.value * kUnit;
  RC_ROLLED for (u32 i = threadIdx.x * Count; i < elements; i += kThreads * Count) {
    u32 place = i;
    u32 tap = peel(place, shape.taps), row = first_unit + place / kUnit;
    if (row >= shape.units) break;
    i64 index = i64(first_unit) * kUnit * shape.taps.value + i;
    if constexpr (Count == 1) {
      const u32 channel = peel(row, shape.row_units) * kUnit + place % kUnit;
      if (channel >= shape.channels) continue;
      index = (i64(row) * shape.channels + channel) * shape.taps.value + tap;
    }
    u32 places[Count];
    f32 totals[Count];
    RC_UNROLL for (int j = 0; j < Count; ++j) {
      places[j] = tap * tap_pitch + place, totals[j] = sums[places[j]];
      if (++tap == shape.taps.value) tap = 0, ++place;
    }
#pragma unroll 4
    for (int lane = 1; lane < shape.lanes; ++lane) {
      RC_UNROLL for (int j = 0; j < Count; ++j) totals[j] += sums[lane * elements + places[j]];
    }
    if (shape.out_type == kF16) store_as<f16>(gradient, index, totals);
    else if (shape.out_type == kBf16) store_as<bf16>(gradient, index, totals);
    else store_as<f32>(gradient, index, totals);
  }
}

RC_KERNEL(kThreads, 8) hopper_weights_sum(const float4* parts, void* gradient, const __grid_constant__ SumShape shape) {
  __shared__ float4 sums[MOST_QUADS];  // [lane][tap][unit][channel]
  const u32 first_unit = blockIdx.x * shape.block_units.value, quads = shape.block_quads.value;
  griddepcontrol_wait();

  // Each lane adds its share of the splits.
  RC_ROLLED for (u32 i = threadIdx.x; i < shape.lanes * quads; i += kThreads) {
    u32 lane = i;
    const u32 quad = peel(lane, shape.block_quads);
    u32 tap = quad / kUnitQuads, row = first_unit + peel(tap, shape.block_units);
    if (row >= shape.units) continue;
    const u32 unit = peel(row, shape.row_units);
    const u64 place = (u64(row) * shape.taps.value + tap) * shape.row_units.value + unit;
    sums[i] = sum_of_lane(parts + place * kUnitQuads + quad % kUnitQuads, lane, shape);
  }
  __syncthreads();

  if (shape.channels % kUnit == 0) write_totals<kQuad>(reinterpret_cast<const f32*>(sums), gradient, first_unit, shape);
  else write_totals<1>(reinterpret_cast<const f32*>(sums), gradient, first_unit, shape);
}
