// The gradient kernels' sizes. The host parses this file for their layout, so it holds plain C only.
// Every pitch counts elements.
#pragma once
#include "portable/arguments.h"

// The inputs along one axis that lie a stride apart, and so meet the same taps; see rawconv/problems/phases.py.
// Its input j meets, for each q below `taps`, the output j - padding + q * dilation and the tap last_tap - q *
// tap_step.
struct Phase {
  Divisor inputs;
  Divisor taps;
  unsigned meets_taps;  // if not, its gradient is zero and `taps` means nothing
  unsigned padding;
  unsigned last_tap;
};

struct PhaseAxis {
  const Phase* phases;
  long long x_pitch;
  long long tap_pitch;  // in the weights
  Divisor count;        // of phases, and so the step between the inputs of one
  Divisor size;         // of x
  unsigned tap_step;
};

// A data gradient, as a forward convolution of y for each phase. What differs between phases is left out of `product`
// and `image`. The image's `inner` is a group's channels, which lie `outer_pitch` apart.
struct DataShape {
  Product product;
  Image image;
  Filter filter;
  PhaseAxis axes[3];
  long long x_image_pitch;
  long long x_channel_pitch;
  long long filter_pitch;  // in the weights, from one of y's channels to the next
  Divisor x_inner;         // x's channels if they come last, else 1
  Divisor x_outer;         // the other of the two
  Divisor x_group;         // a group's channels
  unsigned images;
  unsigned wide;  // four channels of x can be stored as one
};

// A weight gradient by multiply-adds. A pair is a filter and one of its channels.
struct PairsShape {
  Image image;
  Filter y;
  Split split;  // its tiles are single pixels
  unsigned pixels;
  unsigned pairs;
  Divisor lanes;  // the pairs of a block
  Divisor pair_tiles;
  Divisor tap_runs;  // along W
  Divisor channels;  // of a group, as is the next
  Divisor filters;
  long long x_channel_pitch;
  long long w_filter_pitch;
  long long w_channel_pitch;
  long long w_tap_pitch;
};

// y as rows of `width` elements in each of its columns: either `width` channels of a pixel, or as many pixels.
struct BiasShape {
  Split split;  // its tiles are single rows
  unsigned rows;
  unsigned columns;
  unsigned width;
  unsigned type;
  unsigned channels_last;
  Divisor lanes;  // the columns of a block
  Divisor column_tiles;
  Divisor run;  // of contiguous rows
  long long run_pitch;
  long long column_pitch;
};
