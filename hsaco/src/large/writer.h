// Writes a wave's sums to y, 32 pixels at a time through LDS of its own, so that a pixel's channels leave together.
#pragma once
#include "common/epilogue.h"
#include "large/arguments.h"
#include "large/tile.h"

namespace rc::large {

constexpr int kQuad = 4, kQuads = kWaveFilters / kQuad;
using Quad = Pack<Sum<Element>, kQuad>;
constexpr int kBandBytes = kSide * kQuads * sizeof(Quad);

class Writer {
  static constexpr u32 kUsualType = same<Element, f16> ? kF16 : same<Element, bf16> ? kBf16 : kF32;
  const LargeShape& shape;
  const Place& place;
  void* const y;
  Quad* const band;

 public:
  RC_DEVICE Writer(const LargeShape& shape, const Place& place, void* y, u8* shared)
      : shape(shape), place(place), y(y), band(reinterpret_cast<Quad*>(shared + wave() * kBandBytes)) {}

  RC_DEVICE void write(const Sums& sums, const Epilogue& epilogue) const {
    RC_UNROLL for (int i = 0; i < kDown; ++i) {
      const u32 first = place.pixel + wave_pixel() + i * kSide;
      spread(sums.at[i]);
      order_wave();
      if (same<Element, i8> || epilogue.out_type != kUsualType || epilogue.activation > kRelu) {
        drain(epilogue, first);
      } else {  // the usual case has a loop of its own, from which the compiler drops the other choices
        Epilogue usual = epilogue;
        usual.activation = epilogue.activation ? kRelu : kIdentity;
        usual.out_type = kUsualType;
        drain(usual, first);
      }
      order_wave();
    }
  }

 private:
  // A wave's LDS accesses take effect in order, so only the compiler needs telling.
  static RC_DEVICE void order_wave() {
    __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
    __builtin_amdgcn_wave_barrier();
  }

  // Permuted within each pixel's row, so that the same quad of neighbouring pixels covers every bank.
  RC_DEVICE Quad& at(u32 pixel, u32 quad) const { return band[pixel * kQuads + (quad ^ pixel % kQuads)]; }

  RC_DEVICE void spread(const Square (&squares)[kAcross]) const {
    RC_UNROLL for (int pair = 0; pair < kQuads / 2; ++pair) {
      const Square& square = squares[pair / 4];
      const int e = pair % 4 * kQuad;
      at(lane() % kSide, 2 * pair + lane() / kSide) = {square[e], square[e + 1], square[e + 2], square[e + 3]};
    }
  }

  RC_DEVICE void drain(const Epilogue& epilogue, u32 first) const {
    const u32 filter = place.filter + wave_filter() + lane() % kQuads * kQuad;
    const u32 channel = place.group * shape.filters + filter, channels = shape.groups.value * shape.filters;
    if (filter >= shape.filters) return;
    RC_ROLLED for (u32 pixel = lane() / kQuads; pixel < kSide && first + pixel < shape.pixels;
                   pixel += kLanes / kQuads) {
      const Quad quad = at(pixel, lane() % kQuads);
      store_outputs(epilogue, y, place.part * shape.part_pitch + i64(first + pixel) * channels + channel, quad.at,
                    channel, 1);
    }
  }
};

}  // namespace rc::large
