// Structs that the Hopper kernels take by value. The host parses this file for their layout, so it holds plain C only.
#pragma once
#include "common/arguments.h"

// One spatial axis. Kernels list them fastest first: W, H, D.
struct Axis {
  Divisor outputs;
  Divisor taps;
  Divisor dilation;
  int inputs;
  int stride;
  int pad;
};

struct Output {
  void* y;
  Epilogue epilogue;
  Divisor plane;  // pixels in one image
  int pixels;     // in all images
  int channels;
};

// How the output channels fall into tiles, and where a group's input lies: further along the channels of x's map or,
// where a step would run on into the next group's, in a map that has the groups in place of images.
struct Groups {
  Divisor tiles;  // of one group
  int filters;
  int channels;
  int apart;
};

struct Im2colShape {
  Axis axis[3];
  int rank;  // 0 for a pointwise convolution, whose input is a plain matrix
  int transposed;
  int resident;  // a block's tiles have the same weights, which stay in the stages of its first
  int items;     // tiles times splits
  Divisor splits;
  Divisor channel_tiles;  // of the output
  Groups groups;
  int channel_blocks;  // of one group's input
  int taps;
  int taps_inside;  // the order of the steps
  // The slowest axis, whose taps are skipped where a whole tile would read only padding. `slice_taps` is 0 if none are.
  Axis outer;
  Divisor slice;         // output pixels for each position on it
  int slice_taps;        // the filter's taps for each of its own
  Divisor padded_plane;  // for a channels-first input: an image's pixels, rounded up to whole blocks
  void* partials;
  unsigned* arrivals;
};

// How the outputs along one axis fall into phases. Taps are flat indices into the reversed filter.
struct PhaseAxis {
  Divisor phases;
  int size;
  int stride;
  int tap_step;
  int offset_step;
  int taps[32];
  int first_tap[32];
  int first_offset[32];  // of the input, from the window's corner
};

struct PhasesShape {
  Axis axis[3];  // of the windows, of which there is one for each stride of outputs
  PhaseAxis phase_axis[3];
  int rank;
  int transposed;
  int together;
  int tiles;   // of one phase
  int pixels;  // likewise
  Divisor phases;
  Divisor clusters;
  int rotation;
  Divisor channel_tiles;
  Groups groups;
  int channel_blocks;
  int taps;
};

// Windows that do not overlap, along one axis of x. Pitches are those of the product that holds their taps.
struct SpreadAxis {
  Divisor size;
  Divisor stride;
  int pad;
  int taps;
  int windows;
  int tap_pitch;
  int window_pitch;
};

struct SpreadShape {
  SpreadAxis axis[3];
  int channel_pitch;
  int rows;  // of x, in all its planes
};

// A channels-first input that a kernel transposes itself, in aligned words of one or two pixels.
struct PlanarInput {
  const void* values;
  int images;
  int channels;
  Divisor plane;
  Divisor plane_words;
  Divisor run_words;
  int batches;  // a warp's turns at loading that fill one stage
};

// A tile is `rows` by `columns` output pixels. A flat one has a single row, which runs on through rows and images.
struct PatchShape {
  Axis axis[3];
  int transposed;
  int tiles;
  Divisor channel_tiles;
  int flat;
  int rows;
  Divisor columns;
  Divisor tiles_across;
  Divisor tiles_down;
  int channel_blocks;
  int pitch;       // pixels between input rows in shared memory
  int runs;        // stretches of consecutive input pixels in a patch
  int run_length;  // the longest
  int stages;
  int stage_bytes;
  int weight_slots;
  int resident;  // the weights fit, and are loaded once
  int staggered;
  int piece;  // channels-last: pixels that one copy brings of a run
  PlanarInput planar;
  unsigned swizzle_shift;
  unsigned swizzle_mask;
  unsigned reversed_lanes;  // a lane with this bit stores its second pixel first
};

// A tile is `rows` by `columns` output pixels of one image, and its patch `runs` rows of `run_length` input pixels.
struct HaloShape {
  Axis axis[3];
  int transposed;
  int tiles;  // for each tile of output channels
  Divisor channel_tiles;
  int workers;  // blocks, likewise
  int rows;
  int columns;
  Divisor tiles_across;
  Divisor tiles_down;
  int channel_blocks;
  Divisor pitch;   // pixels between the patch's rows in shared memory
  int block_step;  // pixels between the starts of two wgmmas' operands
  int group_step;  // and between an operand's groups of eight
  int runs;
  int run_length;
  int stages;  // for each warpgroup
  int stage_bytes;
  PlanarInput planar;
};

// A strided tensor to be written channels-last, each pixel's channels padded with zeros to whole chunks of 16 bytes.
struct RepackJob {
  const void* source;
  void* target;
  long long image_stride;
  long long channel_stride;
  long long run_stride;  // if not 0, the channels of 32 bits come in runs, this far apart
  Divisor run;
  long long stride[4];
  Divisor size[4];
  Divisor channel_tiles;
  Divisor row_chunks;
  int pixels;
  int channels;
  int even_first;  // each two chunks are stored as their even channels, then their odd ones
  int split;       // fp32 becomes two tf32 tensors, the second holding what the first lost
  int blocks;
};
