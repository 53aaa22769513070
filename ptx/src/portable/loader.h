// Moves an operand's tiles from global to shared memory, in the widest pieces that its layout allows.
//
// An operand says where its elements lie. It has:
//   Row row(index)              what is fixed for a row, worked out once
//   Column column(depth)        what is fixed for a depth
//   drop(row)                   a chance to mark a row that is past the last
//   kWalks                      column() must be called for every tile, in order
//   enter(row, tile)            a chance to update a row for the next tile
//   holds(row, column)          false for padding and past the depth, where zeros are loaded
//   address(row, column), base  the element, and an address that is always safe to read
//   transform(element)          the user's expression; the host asks for kElements if there is one
#pragma once
#include "portable/arguments.h"
#include "portable/tile.h"

namespace rc {

// rawconv/kernels/portable/layouts.py has the same numbers.
enum Pattern : u32 {
  kElements,  // one element a load: any layout
  kWords,     // 4 bytes of depth a load
  kChunks,    // 16 bytes of depth a load, asynchronously where the chip can
  kAcross,    // eight rows a load, transposed in registers
  kAny,       // as a template argument: whichever the host chose
};

template <class Operand, int Rows> class TileLoader {
  using T = typename Operand::Element;
  using Row = typename Operand::Row;
  using Column = typename Operand::Column;
  using Bits = Choose<sizeof(T) == 1, u8, Choose<sizeof(T) == 2, u16, u32>>;
  static constexpr int kChunkDepth = kChunkBytes / sizeof(T), kWordDepth = 4 / sizeof(T), kBits = 8 * sizeof(T);
  static constexpr int kRowsAtOnce = kThreads / kRowChunks;
  static constexpr int kTurns = (Rows + kRowsAtOnce - 1) / kRowsAtOnce;
  // With kAcross a thread takes one word of depth from each of eight rows.
  static constexpr int kBand = 8, kBandRowsAtOnce = kThreads / (kRowBytes / 4) * kBand;
  static constexpr int kBandTurns = (Rows + kBandRowsAtOnce - 1) / kBandRowsAtOnce;

  Row rows[kTurns];
  u32 pattern, lanes_along_rows;
  u32 slot;    // this thread's chunk of a row, or with kAcross its word
  u32 offset;  // of that slot in a tile

 public:
  // What a thread has read and not yet written.
  struct Staged {
    u32 words[greater(4 * kTurns, kBand* kBandTurns)];
  };

  // The same, one element a register, since packing them or clearing the absent ones would mean waiting for them.
  struct Loose {
    u32 elements[kTurns * kChunkDepth];
    u32 present[4 * kTurns];  // a mask for each packed word
  };

  // Rows past `count` repeat the last one unless the operand drops them. Their sums are never stored.
  RC_DEVICE TileLoader(const Operand& operand, const Access& access, u32 tile_row, u32 count)
      : pattern(access.pattern), lanes_along_rows(access.lanes_along_rows) {
    const u32 first_row = take_seat(thread_index());
    const bool across = pattern == kAcross;
    RC_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
      const u32 index = tile_row + first_row + turn * (across ? kBandRowsAtOnce : kRowsAtOnce);
      rows[turn] = operand.row(lesser(index, count - (across ? kBand : 1)));
      if (index >= count) operand.drop(rows[turn]);
    }
  }

  // The depths between the Columns that `load` and `fetch` are given. Chunks need only the first of each.
  template <u32 Known> static constexpr int kSpacing = Known == kChunks && !Operand::kWalks ? kChunkDepth : 1;

  template <u32 Known> RC_DEVICE bool has(u32 which) const { return (Known == kAny ? pattern : Known) == which; }

  // Starts an asynchronous copy if the pattern allows one, and otherwise goes through registers at once.
  template <u32 Known> RC_DEVICE void load(const Operand& operand, u32 tile, const Column* columns, u8* to) {
    // A gather has no registers to spare, so the seat is worked out again.
    if constexpr (Known == kAny) take_seat(thread_index_afresh());
    if (!has<Known>(kChunks)) return deposit<Known>(fetch<Known>(operand, tile, columns), to);
    if (idle<kChunks>()) return;
    const Column column = columns[slot * (kChunkDepth / kSpacing<Known>)];
    RC_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
      operand.enter(rows[turn], tile);
      copy_chunk_async(own_chunk(to, turn), operand.address(rows[turn], column), operand.holds(rows[turn], column));
    }
  }

  template <u32 Known> RC_DEVICE auto fetch(const Operand& operand, u32 tile, const Column* columns) {
    RC_UNROLL for (int turn = 0; turn < kTurns; ++turn) operand.enter(rows[turn], tile);
    Choose<Known == kElements, Loose, Staged> staged = {};
    if (idle<Known>()) return staged;
    if constexpr (Known == kElements) fetch_loose(operand, columns, staged);
    else if (has<Known>(kChunks)) fetch_chunks(operand, columns[slot * (kChunkDepth / kSpacing<Known>)], staged);
    else if (has<Known>(kAcross)) fetch_across(operand, columns, staged);
    else if (sizeof(T) < 4 && has<Known>(kWords)) gather<4>(operand, columns, staged);
    else gather<sizeof(T)>(operand, columns, staged);
    return staged;
  }

  template <u32 Known> RC_DEVICE void deposit(const Loose& loose, u8* to) const {
    Staged staged = {};
    RC_UNROLL for (int i = 0; i < kTurns * kChunkDepth; ++i) {
      staged.words[i / kWordDepth] |= transformed(loose.elements[i]) << i % kWordDepth * kBits;
    }
    RC_UNROLL for (int word = 0; word < 4 * kTurns; ++word) staged.words[word] &= loose.present[word];
    deposit<Known>(staged, to);
  }

  template <u32 Known> RC_DEVICE void deposit(const Staged& staged, u8* to) const {
    if (idle<Known>()) return;
    if (has<Known>(kAcross)) return deposit_across(staged, to);
    RC_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
      const u32* words = staged.words + 4 * turn;
      write_shared(own_chunk(to, turn), Chunk{{words[0], words[1], words[2], words[3]}});
    }
  }

 private:
  // Returns the thread's first row.
  RC_DEVICE u32 take_seat(u32 thread) {
    if (pattern == kAcross) {
      const u32 row = (thread % 4 + thread / 64 * 4) * kBand;
      slot = thread / 4 % 16;
      offset = chunk_offset(row, slot / 4) + slot % 4 * 4;
      return row;
    }
    const u32 row = lanes_along_rows ? thread % kRowsAtOnce : thread / kRowChunks;
    slot = lanes_along_rows ? thread / kRowsAtOnce : thread % kRowChunks;
    offset = chunk_offset(row, slot);
    return row;
  }

  template <u32 Known> RC_DEVICE bool idle() const {
    return Rows < (Known == kAny || Known == kAcross ? kBandRowsAtOnce : kRowsAtOnce) && offset >= Rows * kRowBytes;
  }

  RC_DEVICE u8* own_chunk(u8* tile, int turn) const { return tile + offset + turn * kRowsAtOnce * kRowBytes; }

  template <int Words> static RC_DEVICE void read_words(u32* to, const T* from, bool present) {
    Pack<u32, Words> words = {};
    if (present) words = *reinterpret_cast<const Pack<u32, Words>*>(from);
    RC_UNROLL for (int i = 0; i < Words; ++i) to[i] = words.at[i];
  }

  RC_DEVICE void fetch_chunks(const Operand& operand, const Column column, Staged& staged) const {
    RC_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
      read_words<4>(staged.words + 4 * turn, operand.address(rows[turn], column), operand.holds(rows[turn], column));
    }
  }

  RC_DEVICE void fetch_loose(const Operand& operand, const Column* columns, Loose& loose) const {
    RC_UNROLL for (int k = 0; k < kChunkDepth; ++k) {
      const Column column = (columns + slot * kChunkDepth)[k];
      RC_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
        const int i = turn * kChunkDepth + k;
        const bool present = operand.holds(rows[turn], column);
        loose.elements[i] =
            *reinterpret_cast<const Bits*>(present ? operand.address(rows[turn], column) : operand.base);
        loose.present[i / kWordDepth] |= present ? u32(Bits(~0u)) << i % kWordDepth * kBits : 0;
        settle(loose.present[i / kWordDepth]);
      }
    }
  }

  // Single bytes take two rounds, since every load on its way holds a register.
  template <int Bytes> RC_DEVICE void gather(const Operand& operand, const Column* columns, Staged& staged) const {
    constexpr int kRounds = Bytes == 1 ? 2 : 1, kWords = 4 / kRounds;
    columns += slot * kChunkDepth;
    RC_ROLLED for (int round = 0; round < kRounds; ++round, columns += kChunkDepth / kRounds) {
      RC_UNROLL for (int word = 0; word < 4 * kTurns; ++word) {
        staged.words[word] = word % 4 + kWords < 4 ? staged.words[word + kWords] : 0;
      }
      RC_UNROLL for (int byte = 0; byte < 4 * kWords; byte += Bytes) {
        const Column column = columns[byte / sizeof(T)];
        RC_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
          staged.words[4 * turn + 4 - kWords + byte / 4] |= read_piece<Bytes>(operand, rows[turn], column)
                                                            << byte % 4 * 8;
        }
      }
    }
  }

  template <int Bytes> static RC_DEVICE u32 read_piece(const Operand& operand, const Row& row, const Column& column) {
    const bool present = operand.holds(row, column);
    const u32 bits = load_or_zero<Bytes>(operand.address(row, column), present, operand.base);
    return Operand::kTransforms && Bytes == sizeof(T) && present ? transformed(bits) : bits;
  }

  static RC_DEVICE u32 transformed(u32 bits) { return bit_cast<Bits>(Operand::transform(bit_cast<T>(Bits(bits)))); }

  // The band's eight elements at one depth fill kBandWords words; kWordDepth such runs are staged one after another.
  static constexpr int kBandWords = kBand / kWordDepth;

  RC_DEVICE void fetch_across(const Operand& operand, const Column* columns, Staged& staged) const {
    constexpr int kWordsALoad = lesser(kBandWords, 4);
    RC_UNROLL for (int k = 0; k < kWordDepth; ++k) {
      const Column column = (columns + slot * kWordDepth)[k];
      RC_UNROLL for (int turn = 0; turn < kBandTurns; ++turn) {
        const T* from = operand.address(rows[turn], column);
        const bool present = operand.holds(rows[turn], column);
        RC_UNROLL for (int word = 0; word < kBandWords; word += kWordsALoad) {
          read_words<kWordsALoad>(staged.words + turn * kBand + k * kBandWords + word, from + word * kWordDepth,
                                  present);
        }
      }
    }
  }

  RC_DEVICE void deposit_across(const Staged& staged, u8* to) const {
    RC_UNROLL for (int turn = 0; turn < kBandTurns; ++turn) {
      RC_UNROLL for (int row = 0; row < kBand; ++row) {
        u32 word = 0;
        RC_UNROLL for (int k = 0; k < kWordDepth; ++k) {
          const u32 run = staged.words[turn * kBand + k * kBandWords + row / kWordDepth];
          word |= u32(Bits(run >> row % kWordDepth * kBits)) << k * kBits;
        }
        const u32 permuted = offset ^ chunk_offset(row, 0) % kRowBytes;
        write_shared(to + permuted + (turn * kBandRowsAtOnce + row) * kRowBytes, word);
      }
    }
  }
};

}  // namespace rc
