// Channels-first stores of planes that start anywhere in a sector, one run of consecutive outputs at a time. Its whole
// sectors go by 16 bytes, and each of its two ends by one instruction. The tile is staged again for each run, so this
// is for tiles with one or two.
//
// Channels that are 16 apart start at the same place in a sector, so a thread works out its addresses only once.
#pragma once
#include "hopper/epilogue/stager.cuh"

namespace rc {

class Writer : public Stager {
  static constexpr int kPlaces = BLOCKS * kBlockPixels, kPitch = kPlaces * sizeof(Out) + kChunk;
  static constexpr int kFitting = kBufferBytes / kPitch;
  static constexpr int kChannels = largest_power_of_two_in(TILE_K, kFitting >= 64 ? 64 : kFitting >= 32 ? 32 : 16);
  static constexpr int kSector = 32 / sizeof(Out), kChunkElements = kChunk / sizeof(Out);
  static constexpr int kRowLanes = kBlockPixels / kChunkElements, kWarpRows = kPieceChannels / kGroupWarps;

  static_assert(kStoresMatrices && !kTakesResidual && !PAIRS, "runs are for 16-bit outputs with no residual");
  static_assert(kChannels <= kFitting, "a piece of the whole tile must fit in the staging area");

  struct Run {
    Out* origin;  // in the tile's first channel
    int start, length, channels;
  };

  // Where a run's whole sectors begin and end in one channel.
  struct Whole {
    int begin, end;

    RC_DEVICE Whole(const Run& run, u32 offset) {
      const u32 first = u32(reinterpret_cast<u64>(run.origin)) / sizeof(Out) + offset;
      begin = -first % kSector, end = greater<int>(run.length - (first + run.length) % kSector, begin);
    }
  };

  // What a thread copies of the first 16 channels. It does the same for each 16 that start before `room`.
  struct Share {
    u32 offset, from;
    int room;
  };

 public:
  RC_DEVICE Writer(const Output& output, u32 staging, int group) : Stager(output, staging, group) {}

  template <class Locate> RC_DEVICE void write(Sums (&sums)[BLOCKS], int first_channel, Locate locate, Rows rows) {
    int column = peel(rows.first, rows.pitch);
    RC_ROLLED for (int start = 0; start < kPlaces; start += rows.pitch.value - column, column = 0) {
      const int pixel = locate(start), length = lesser(rows.width - column, kPlaces - start);
      if (pixel < 0 || length <= 0) continue;
      write_run(sums,
                {plane_element(pixel, first_channel), start, length, lesser(TILE_K, end_channel_ - first_channel)});
    }
  }

 private:
  RC_DEVICE Share share_at(const Run& run, int row, int place, bool wanted) const {
    return {row * output_.plane.value + place, u32(staging_ + row * kPitch + (run.start + place) * sizeof(Out)),
            wanted ? run.channels - row : 0};
  }

  RC_DEVICE void write_run(const Sums (&sums)[BLOCKS], Run run) const {
    // A warp has four channels of each 16. Eight lanes take a channel's chunks; half a warp takes one of its ends.
    const int lane = afresh(lane_index()), first_row = warp_pixel() / kWarpPixels * kWarpRows,
              row = first_row + lane / kRowLanes;
    const Whole whole(run, row * output_.plane.value);
    const int place = whole.begin + lane % kRowLanes * kChunkElements, chunk_room = whole.end - place;
    const Share chunks = share_at(run, row, place, true);
    Share ends[kWarpRows];
    RC_UNROLL for (int i = 0; i < kWarpRows; ++i) {
      const Whole own(run, (first_row + i) * output_.plane.value);
      const int end_place = lane < kSector ? lane : own.end + lane - kSector;
      ends[i] =
          share_at(run, first_row + i, end_place, end_place < run.length && (lane >= kSector || lane < own.begin));
    }

    RC_ROLLED for (int base = 0; base < run.channels; base += kChannels) {
      sync_warpgroup(group_);
      RC_UNROLL for (int first = 0; first < TILE_K; first += kChannels) {
        if (first == base) stage(sums, first);
      }
      sync_warpgroup(group_);
      RC_UNROLL for (int piece = 0; piece < kChannels; piece += kPieceChannels) {
        RC_UNROLL for (int block = 0; block < kPlaces; block += kBlockPixels) {
          copy_chunk_if(base + piece < chunks.room && block < chunk_room, run.origin + chunks.offset + block,
                        chunks.from, piece * kPitch + block * sizeof(Out));
        }
        RC_UNROLL for (const Share& end : ends)
            copy_element_if(base + piece < end.room, run.origin + end.offset, end.from + piece * kPitch);
        run.origin += u64(output_.plane.value) * kPieceChannels;
      }
    }
  }

  RC_DEVICE void stage(const Sums (&sums)[BLOCKS], int first) const {
    RC_UNROLL for (int offset = 0; offset < kChannels; offset += kPieceChannels) {
      RC_UNROLL for (int block = 0; block < BLOCKS; ++block) {
        const u32 corner = staging_ + offset * kPitch + (block * kBlockPixels + warp_pixel()) * sizeof(Out);
        stage_planes<kPitch>(sums[block], first + offset, corner);
      }
    }
  }

  // From an address that may be half way through a word. In assembly, as is the next, or the compiler branches.
  RC_DEVICE static void copy_chunk_if(bool wanted, Out* to, u32 from, u32 further) {
    asm volatile(
        "{.reg .pred p, odd; .reg .b32 a, b, c, d, e; setp.ne.u32 p, %0, 0; setp.ne.and.u32 odd, %3, 0, p;"
        " mov.b32 e, 0;"
        " @p ld.shared.b32 a, [%2]; @p ld.shared.b32 b, [%2+4]; @p ld.shared.b32 c, [%2+8];"
        " @p ld.shared.b32 d, [%2+12]; @odd ld.shared.b32 e, [%2+16];"
        " shf.r.wrap.b32 a, a, b, %3; shf.r.wrap.b32 b, b, c, %3; shf.r.wrap.b32 c, c, d, %3; shf.r.wrap.b32 d, d, e, %3;"
        " @p st.global.v4.b32 [%1], {a, b, c, d};}" ::"r"(u32(wanted)),
        "l"(to), "r"((from & ~3u) + further), "r"(from % 4 * 8)
        : "memory");
  }

  RC_DEVICE static void copy_element_if(bool wanted, Out* to, u32 from) {
    asm volatile(
        "{.reg .pred p; .reg .b16 v; setp.ne.u32 p, %0, 0; @p ld.shared.b16 v, [%2]; @p st.global.b16 [%1], v;}" ::"r"(
            u32(wanted)),
        "l"(to), "r"(from)
        : "memory");
  }
};

}  // namespace rc
