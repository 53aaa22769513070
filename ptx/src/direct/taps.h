// The reduction of gather.cu. Taps are packed into it as pieces: the PIECE_BYTES that one load gathers from the patch.
// A table says where each piece lies.
#pragma once
#include "direct/patch.h"
#include "direct/weights.h"
#include "direct/words.h"

namespace rc {

constexpr int kParts = 4 / PIECE_BYTES;  // pieces in a register
constexpr int kLanePieces = 2 * kParts;  // what a lane gathers for one pixel in one step
constexpr int kPieceLength = PIECE_BYTES / sizeof(In);

// With direct channels-last stores, a lane gets this many channels in a row.
constexpr int kLaneChannels = CHANNELS_LAST && !STAGED ? lesser<int>(2 * CHANNEL_TILES, kChunk / sizeof(Out)) : 2;

// The columns are shuffled so that a lane's sums for a pixel come in such runs, and a quad's runs adjoin.
RC_DEVICE constexpr int channel_in_slab(int tile, int column) {
  constexpr int kTiles = kLaneChannels / 2;
  return tile / kTiles * (kQuad * kLaneChannels) + column / 2 * kLaneChannels + tile % kTiles * 2 + column % 2;
}

struct Piece {
  u32 run;
  int first;  // its first element's place in the run; negative in the lead

  RC_DEVICE Piece(const GatherTiling& tiling, int step, int lane_piece, int quad_lane)
      : run((step * kLanePieces + lane_piece) * kQuad + quad_lane) {
    first = split(run, tiling.run_pieces) * kPieceLength - tiling.run_lead;
  }

  RC_DEVICE bool is_tap(const GatherTiling& tiling, int element) const {
    return run < tiling.runs && within(first + element, tiling.run_length);
  }
};

// An entry has a piece's offset in its high half, and in its low half its share of a byte permutation that builds the
// register. That clears whatever is no tap: a zero weight alone would let a neighbour's NaN or infinity in.
RC_DEVICE void build_tap_table(const Shape& shape, const GatherTiling& tiling) {
  constexpr u32 kZeroByte = 7;  // the permutation's second operand is zero, or a piece extended with zeros
  RC_ROLLED for (int index = thread_index(); index < tiling.steps * kQuad * kLanePieces; index += THREADS) {
    const int lane_piece = index % kLanePieces, part = lane_piece % kParts;
    const Piece piece(tiling, index / (kLanePieces * kQuad), lane_piece, index / kLanePieces % kQuad);
    u32 rest = piece.run;
    int offset = (piece.first + tiling.run_lead) * sizeof(In);
    offset += split(rest, tiling.row_runs) * shape.dilation_w * pixel_bytes(shape);
    offset += split(rest, tiling.filter_h) * shape.dilation_h * tiling.row_pitch;
    offset += split(rest, tiling.filter_d) * tiling.slice_pitch;
    offset += rest * tiling.plane_pitch;
    u32 entry = piece.run < tiling.runs ? offset << 16 : 0;
    if constexpr (!same<In, i8>) {
      RC_UNROLL for (int byte = 0; byte < PIECE_BYTES; ++byte) {
        const u32 source = piece.is_tap(tiling, byte / sizeof(In)) ? 4 * part + byte : kZeroByte;
        entry |= source << 4 * (part * PIECE_BYTES + byte);
      }
    }
    shared_at<u32>(tiling.taps_at + 4 * index) = entry;
  }
}

// One register of a pixel's taps, from its `kParts` entries.
RC_DEVICE u32 gather(int window, const u32* entries) {
  u32 parts[kParts];
  RC_UNROLL for (int i = 0; i < kParts; ++i) {
    load_bytes(parts + i, shared_bytes + (window + (entries[i] >> 16)), PIECE_BYTES);
  }
  if constexpr (kParts == 4) {
    const u32 low = permute_bytes(parts[0], parts[1], kLowBytes), high = permute_bytes(parts[2], parts[3], kLowBytes);
    return permute_bytes(low, high, kLowHalves);
  } else if constexpr (kParts == 2) {
    return permute_bytes(parts[0], parts[1], same<In, i8> ? kLowHalves : entries[0] | entries[1]);
  } else {
    return same<In, i8> ? parts[0] : permute_bytes(parts[0], 0, entries[0]);
  }
}

// `w` starts at the block's first channel, and `channels` are left in the group from there.
RC_DEVICE void keep_weights(const GatherTiling& tiling, const In* w, int channels) {
  const int lane = lane_index(), filter_length = tiling.runs * tiling.run_length;
  RC_ROLLED for (u32 index = warp_index(); index < tiling.block_slabs * tiling.steps; index += THREADS / kWarpSize) {
    const int slab = index / tiling.steps, step = index % tiling.steps;
    StepWords words;
    RC_UNROLL for (int lane_piece = 0; lane_piece < kLanePieces; ++lane_piece) {
      const Piece piece(tiling, step, lane_piece, lane % kQuad);
      RC_UNROLL for (int tile = 0; tile < CHANNEL_TILES; ++tile) {
        const int channel = slab * kSlab + channel_in_slab(tile, lane / kQuad);
        const In* source = w + (channel * filter_length + int(piece.run) * tiling.run_length + piece.first);
        RC_UNROLL for (int element = 0; element < kPieceLength; ++element) {
          const u32 weight = load_element(source + element, channel < channels && piece.is_tap(tiling, element));
          const int byte = lane_piece % kParts * PIECE_BYTES + element * sizeof(In);
          words.at[2 * tile + lane_piece / kParts] |= weight << 8 * byte;
        }
      }
    }
    keep_step(index, words);
  }
}

}  // namespace rc
