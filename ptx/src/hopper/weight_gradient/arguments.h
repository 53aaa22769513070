// Structs that the weight gradient's kernels take by value. The host parses this file, so it holds plain C only.
#pragma once
#include "hopper/arguments.h"

// Where a block leaves its sums: in the gradient itself, or in its split's fp32 part of it. Pitches count elements.
struct SumTarget {
  void* values;
  long long split_pitch;
  long long filter_pitch;
  int tap_pitch;
  int is_fp32;   // else it has the inputs' type
  int channels;  // of one group
  int filters;   // likewise
};

// The product has a row for each (tap, channel) and a column for each filter. Its depth, in steps of some pixels, is
// shared out between splits: each takes `steps`, and the first `longer_splits` one more.
struct Division {
  int items;  // tiles times splits
  Divisor row_tiles;
  Divisor column_tiles;
  Divisor groups;
  int steps;
  int longer_splits;
};

struct Im2colGradientShape {
  Axis axis[3];
  int rank;  // 0 for a pointwise convolution, whose input is a plain matrix
  Division division;
  Divisor tap_chunks;  // a chunk of rows is ROW bytes of one tap's channels
  int chunks;
  Divisor image_steps;  // for channels-first operands
};

// A step is `rows` by `columns` pixels of y, and the patch of x under them for one depth tap.
struct PatchGradientShape {
  Axis axis[3];
  Division division;
  Divisor tap_tiles;  // row tiles go by taps, then by channels, then by depth tap
  Divisor channel_tiles;
  Divisor tile_chunks;  // of 16 bytes of channels
  int rows;
  Divisor columns;
  Divisor steps_across;
  Divisor steps_down;
  int turns;  // of the loop over a step's pixels
  int patch_rows;
  int patch_columns;
  int x_boxes;
  int x_box_bytes;
  int y_box_bytes;
  int stages;
  int stage_bytes;
  PlanarInput x_planar;
  PlanarInput y_planar;
};

// Parts are [split][row][tap][channel], with whole units of 8 channels. Their sum goes to [row][channel][tap].
struct SumShape {
  long long split_quads;  // a quad is four floats
  int splits;
  int units;
  int channels;
  Divisor row_units;
  Divisor taps;
  Divisor block_units;
  Divisor block_quads;
  int lanes;  // threads that share a quad's splits
  unsigned out_type;
};
