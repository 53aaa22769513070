// Structs that the direct kernels take by value. The host parses this file for their layout, so it holds plain C only.
#pragma once
#include "common/arguments.h"

// One sample's convolution, always in three dimensions.
struct Shape {
  int groups;
  int c;  // a group's, as is k
  int k;
  int in_d;
  int in_h;
  int in_w;
  int out_d;
  int out_h;
  int out_w;
  int filter_d;
  int filter_h;
  int filter_w;
  int stride_d;
  int stride_h;
  int stride_w;
  int dilation_d;
  int dilation_h;
  int dilation_w;
  int pad_d;
  int pad_h;
  int pad_w;
  int flipped;  // w is that of the layer whose data gradient this is: transposed in each group, with its taps reversed
};

// How gather.cu cuts a problem. Pitches and places in shared memory are in bytes.
struct GatherTiling {
  int tile_pixels;   // a tile is this many consecutive output pixels of one sheet
  int overlap;       // pixels that a staged pass shares with the next
  int sheet_pixels;  // a sheet is an output plane, or one row where whole rows would not fit
  Divisor sheet_tiles;
  Divisor plane_sheets;
  Divisor out_d;
  Divisor out_w;
  int row_chunks;       // 16-byte chunks in a row of the patch
  Divisor row_threads;  // that share them out
  Divisor filter_d;
  Divisor planes;  // of the patch: one a channel, or one in all when channels are last
  int row_pitch;
  int slice_pitch;
  int plane_pitch;
  int patch_bytes;
  int clear_margin;  // a chunk may hold both left padding and data
  int run_length;    // a run is taps that lie side by side in the patch
  int run_lead;      // elements before a run, in its first piece
  Divisor run_pieces;
  Divisor row_runs;
  Divisor filter_h;
  int runs;
  int steps;             // matrix instructions along the reduction
  int block_slabs;       // slabs of output channels that one block computes
  Divisor group_blocks;  // blocks that share a group's output channels
  int stage_pitch;
  int taps_at;
  int affine_at;
  int stage_at;
  int patches_at;
};

// How planes.cu cuts a problem.
struct PlanesTiling {
  Divisor tiles_w;
  Divisor tiles_h;
  Divisor out_d;
  Divisor filter_sets;  // of one group
  Divisor groups;
  Divisor group_weights;
  int block_groups;  // the rest is for staged blocks, which take this many whole groups
  int input_at;
  int output_at;
};

// How depthwise.cu cuts a problem.
struct DepthwiseTiling {
  Divisor lanes;  // threads side by side along the channels, which cover one slab
  Divisor slabs;
  Divisor tiles_w;
  Divisor tiles_h;
  Divisor out_d;
  Divisor filter_weights;  // of one output channel
  int block_tiles;
};

// How scatter.cu cuts a problem. Pitches and places in shared memory are in bytes.
struct ScatterTiling {
  Divisor tile_w;
  Divisor tile_h;
  Divisor tiles_w;
  Divisor tiles_h;
  Divisor patch_w;
  Divisor taps;
  int patch_pixels;
  int lead;   // columns of the patch before the first window, which keep its chunks aligned
  int loads;  // rounds of loading that cover the channels, a multiple of LOADS_AT_ONCE
  int column_pitch;
  int partials_at;
};

// How blocks.cu cuts a problem.
struct BlocksTiling {
  Divisor strip_tiles;
  Divisor stack_strips;
  Divisor stacks_w;
  Divisor stacks_h;
  Divisor out_d;
  Divisor slice_bands;
  Divisor warp_blocks;  // blocks of channels that one thread block's warps share out
  Divisor slabs;        // thread blocks that cover the channels
  Divisor group_filters;
};

// How banded.cu cuts a problem. Pitches and places in shared memory are in bytes.
struct BandedTiling {
  Divisor slabs;
  int block_channels;
  int block_samples;
  Divisor tiles_w;
  Divisor tiles_h;
  Divisor team_threads;
  Divisor chunks;    // 16-byte chunks in a block's channels
  Divisor in_pairs;  // of pixels, in a plane
  Divisor out_pairs;
  int in_plane_pitch;
  int in_sample_pitch;
  int out_plane_pitch;
  int out_sample_pitch;
  int output_at;
  int weights_at;
};
