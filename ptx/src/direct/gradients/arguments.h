// Structs that the direct gradient kernels take by value. The host parses this file, so it holds plain C only.
#pragma once
#include "common/arguments.h"

// How staging.h brings a box of a tensor into shared memory, where each pixel is a row of chunks of eight channels.
struct Staging {
  int loads;  // a `Loads`
  int depth;  // the tensor's sizes, and its pitches in elements
  int height;
  int width;
  int channels;
  int pixel_pitch;
  int channel_pitch;
  int sample_pitch;
  int bundle_channels;    // a bundle is one group, or as many small groups as fill a chunk
  Divisor bundle_chunks;  // of each bundle, that the box holds
  Divisor chunks;
  Divisor columns;  // or pairs of them
  Divisor rows;
  int items;  // slices x rows x columns x chunks
  int slice_step;
  int column_step;
  int pitch;  // bytes from a pixel to the next
  int at;     // the box's place in a stage
};

// The tiles that blocks take in turn, and the two stages of shared memory that they pass through.
struct Tiles {
  Divisor width;
  int height;
  Divisor across;
  Divisor down;
  Divisor planes;
  int stages_at;
  int stage_bytes;
};

// How weights.cu cuts a problem. Steps in shared memory are in bytes.
struct WeightsTiling {
  Tiles tiles;
  Staging x;
  Staging y;
  int lead;  // columns of x's box before the first window
  Divisor x_slabs;
  Divisor y_slabs;
  Divisor bundle_sets;
  int splits;
  Divisor unit_warps;
  Divisor filter_warps;
  Divisor bundle_warps;
  int pixel_warps;
  int units;  // of one bundle: a unit is a chunk of x at one tap
  Divisor taps_w;
  Divisor taps_h;
  int tap_w_step;
  int tap_h_step;
  int tap_d_step;
  int column_step;
  int row_step;
  Divisor slab_channels;  // of one group
  Divisor filter_w;
  Divisor filter_rows;
  Divisor slab_filters;
  Divisor group_filters;
  int part_pitch;
  int tap_pitch;  // in the weights
  int channel_pitch;
};

// How the data gradients cut a problem. Their tiles are counted in strides, each a pixel of every phase.
struct PhasesTiling {
  Tiles tiles;
  Staging y;
  int top;  // of the box, from the tile's corner
  int left;
  int lead;         // columns of the box before the first that any tap reads
  Divisor reach_w;  // pixels of y that a stride of x reads along each axis
  Divisor reach_h;
  int reach;
  Divisor stride_w;
  Divisor phase_sets;
  Divisor slabs;
  int splits;
  Divisor taps;
  Divisor channels;
  int weights_at;
};
