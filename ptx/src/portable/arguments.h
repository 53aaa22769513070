// The portable kernels' sizes. The host parses this file for their layout, so it holds plain C only.
// Every pitch counts elements.
#pragma once
#include "common/arguments.h"

// How several blocks share each sum. Each writes its part, unrounded, to a copy of the output of its own.
struct Split {
  Divisor parts;
  unsigned tiles;  // of depth, in a part
  unsigned pitch;  // between the copies
};

// A product of `rows` x `depth` by `depth` x `columns`, once for each group. Rows are pixels; columns, output channels.
struct Product {
  unsigned rows;
  unsigned columns;
  unsigned depth;
  Divisor column_tiles;
  Divisor groups;
  Split split;
};

// How the threads of a block read one operand's tiles.
struct Access {
  unsigned pattern;
  unsigned lanes_along_rows;  // neighbouring rows lie closer in memory than neighbouring depths
};

// One spatial dimension of a convolution.
struct Axis {
  long long pitch;
  Divisor outputs;
  Divisor taps;
  unsigned size;
  unsigned stride;
  unsigned dilation;
  unsigned padding;
};

// A convolution's input. Depth runs over (outer channel, taps along D, H and W, inner channel), as the filter does:
// `inner` is 1 for NCHW, a group's channels for NHWC, and the vector's length for vectorised channels.
struct Image {
  Axis d;
  Axis h;
  Axis w;
  long long image_pitch;
  long long group_pitch;
  long long outer_pitch;
  Divisor inner;
  Access access;
};

// The weights: one row an output channel, whose depth is stored in contiguous runs.
struct Filter {
  long long row_pitch;
  long long run_pitch;
  Divisor run;
  Access access;
};

// Where a row and a channel lie in y. A row is (image, pixel), and a channel (outer, inner).
struct Output {
  long long image_pitch;
  long long pixel_pitch;
  long long outer_pitch;
  Divisor pixels;
  Divisor inner;
  unsigned along_rows;  // neighbouring rows are contiguous, and not neighbouring channels
  unsigned wide;        // four neighbours can be stored as one
};

struct ConvShape {
  Product product;
  Image image;
  Filter filter;
  Output output;
};

// rawconv/kernels/tables.py builds these, and says what they hold.
struct Tables {
  const long long* steps;
  const unsigned long long* masks;
  const unsigned* rows_d;
  const unsigned* rows_h;
  const unsigned* rows_w;
};

// A shift convolution's input, C,H,W,N.
struct Planes {
  Divisor batch;
  Divisor width;
  unsigned height;
  unsigned margin_h;  // a pixel this near to an edge is not shifted; 0 for a border of zeros
  unsigned margin_w;
  Access access;
};

struct ShiftShape {
  Product product;
  Planes planes;
  Filter filter;
  Output output;
};

// How the direct kernel's threads share out a block's outputs, and walk a window.
struct DirectBlock {
  unsigned channels_a_thread;
  Divisor channel_lanes;
  Divisor runs_a_group;  // of channels_a_thread channels each
  unsigned outer_channels;
  Divisor dilations[3];
  // In the weights, from one outer channel, tap or inner channel to the next.
  long long outer_step;
  long long tap_step;
  long long inner_step;
};

// Parts of sums, laid out alike, to be added up. An element's index runs over (image, outer channel, pixel, inner one).
struct PartsShape {
  unsigned count;  // of elements in a part
  unsigned pitch;
  unsigned parts;
  unsigned integers;
  Divisor lanes;  // the elements of a block
  Divisor inner;
  Divisor pixels;
  Divisor outer;
};

// A strided copy. Blocks cover `near`, along which the target is densest, and `far`; `rest` has the other dimensions.
struct CopyAxis {
  long long extent;
  long long source_pitch;
  long long target_pitch;
  Divisor blocks;
};

struct CopyShape {
  CopyAxis near;
  CopyAxis far;
  CopyAxis rest[6];
  unsigned near_bits;  // a block covers 2^near_bits elements along `near`
  unsigned transposes;
  unsigned source_type;
  unsigned target_type;
};
