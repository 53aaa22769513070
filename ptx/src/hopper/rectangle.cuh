// Transposing a rectangle of a channels-first image into shared memory, with zeros where it lies outside.
#pragma once
#include "hopper/window.cuh"
#include "hopper/word_column.cuh"

namespace rc {

// `runs` rows of `run_length` pixels from a window's corner on, which go `pitch` pixels apart at `address`.
struct Rectangle {
  const PlanarInput& input;
  int size[3];
  const Window& window;
  int runs, run_length, pitch, channel;
  u32 address;
};

template <int Row, bool ReadByWgmma = true> struct RectangleColumn {
  static constexpr bool kFeedsTensorCores = ReadByWgmma;
  WordColumn<Row> words;
  int position, run;
  bool real_row;

  RC_DEVICE void load(u32 index, const Rectangle& rectangle) {
    const PlanarInput& x = rectangle.input;
    const int *size = rectangle.size, *corner = rectangle.window.corner;
    const int word = peel(index, x.run_words);
    run = index;
    const int row = corner[1] + run, start = (corner[2] * size[1] + row) * size[0] + corner[0];
    const int pixel = (start & -kWordPixels) + word * kWordPixels;
    position = pixel - start;
    real_row = u32(row) < u32(size[1]) && u32(corner[2]) < u32(size[2]);
    if (real_row && run < rectangle.runs && u32(pixel) < x.plane.value) {
      const i64 plane = i64(rectangle.window.image) * x.channels + rectangle.channel;
      words.load(static_cast<const Input*>(x.values) + plane * x.plane.value + pixel, x.plane.value);
    }
  }

  RC_DEVICE void store(const Rectangle& rectangle) const {
    words.template store<true>(rectangle.input.plane.value, lane_index() & 4, [&](int offset) {
      const int column = position + offset;
      return Destination{swizzled<Row>(rectangle.address + (run * rectangle.pitch + column) * Row),
                         run < rectangle.runs && u32(column) < u32(rectangle.run_length),
                         !real_row || u32(rectangle.window.corner[0] + column) >= u32(rectangle.size[0])};
    });
  }
};

}  // namespace rc
