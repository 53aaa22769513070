// The large tiles' sizes. The host parses this file for their layout, so it holds plain C only.
#pragma once
#include "common/arguments.h"

// One spatial dimension. Pitches are in bytes.
struct LargeAxis {
  Divisor outputs;
  Divisor taps;
  int size;
  int stride;
  Divisor dilation;
  int padding;
  unsigned pitch;
  unsigned tap_pitch;
  unsigned first_bit;  // of its taps, in a word that has a bit for each tap along each axis
};

struct LargeShape {
  LargeAxis axis[3];     // W, H and D
  long long part_pitch;  // outputs from one part of a split sum to the next
  unsigned images;
  unsigned image_bytes;
  unsigned pixels;       // of the output
  unsigned filters;      // of one group
  Divisor tap_chunks;    // of 16 bytes, in one group's channels
  unsigned chunks;       // of one filter
  unsigned part_chunks;  // that one block sums over
  unsigned blocks;
  Divisor chiplets;
  Divisor filter_tiles;
  Divisor groups;
  Divisor parts;
};
