// Channels-last convolution as an implicit GEMM in large tiles, on CDNA's 32 x 32 MFMA.
//
// A stage is 64 bytes of depth. While one is multiplied, the next is written to the other half of LDS, and two more are
// on their way from global memory. Each half of a stage's fragments is read while the other half is multiplied, so a
// turn has one barrier, and no MFMA waits for it. Waits and hazards are left to the compiler.
#include "large/loader.h"
#include "large/writer.h"

namespace rc::large {

constexpr int kSharedBytes = 2 * kStageBytes;
constexpr int kLoads = kPixelLoads + kFilterLoads, kReads = kDown + kAcross;

static_assert(kSharedBytes <= 64 << 10, "a workgroup has 64 KB of LDS");
static_assert(kWaves * kBandBytes <= kSharedBytes, "the sums leave through the stages' memory");

// Blocks are dealt to the chiplets in turn, and each chiplet has its own L2. So each is given a run of neighbouring
// tiles, of which those that share their input come together.
RC_DEVICE Place place_of_block(const LargeShape& shape) {
  u32 turn = block_x(), each = shape.blocks;
  const u32 chiplet = peel(turn, shape.chiplets), spare = peel(each, shape.chiplets);
  u32 tile = chiplet * each + lesser(chiplet, spare) + turn;
  const u32 filter_tile = peel(tile, shape.filter_tiles), group = peel(tile, shape.groups);
  const u32 part = peel(tile, shape.parts);
  return {tile * kPixels, filter_tile * kFilters, group, part};
}

// The kinds of instruction that the compiler's scheduler can be asked for.
enum Kind { kArithmetic = 0x2, kMfma = 0x8, kGlobalRead = 0x20, kLdsRead = 0x100, kLdsWrite = 0x200 };

// Asks for `Count` instructions of a kind, each issued with some arithmetic while `Mfmas` products run.
template <Kind What, int Count, int Mfmas> RC_DEVICE void interleave() {
  constexpr int kArithmeticEach = 3;
  RC_UNROLL for (int i = 0; i < Count; ++i) {
    if constexpr (Mfmas > 0) __builtin_amdgcn_sched_group_barrier(kMfma, Mfmas, 0);
    __builtin_amdgcn_sched_group_barrier(What, 1, 0);
    __builtin_amdgcn_sched_group_barrier(kArithmetic, kArithmeticEach, 0);
  }
}

class Pipeline {
  Loader loader;
  u8* const shared;
  Staged staged[2];
  Fragments early, late;

 public:
  Sums sums;

  RC_DEVICE Pipeline(const void* x, const void* w, const LargeShape& shape, const Place& place, u8* shared)
      : loader(x, w, shape, place), shared(shared) {}

  RC_DEVICE void run(u32 turns) {
    loader.fetch(staged[0], loader.advance());
    loader.fetch(staged[1], loader.advance());
    staged[0].deposit(shared);
    loader.fetch(staged[0], loader.advance());
    sync_block();
    early.read(shared, 0);
    // Registers cannot be indexed, so the loop has an even and an odd turn.
    RC_ROLLED for (; turns >= 2; turns -= 2) turn<0>(), turn<1>();
    if (turns) {
      late.read(shared, 1);
      sums.add(early);
      sums.add(late);
    }
  }

 private:
  // The other half of LDS was last read before the last turn's barrier, so it is free to be written.
  template <int Parity> RC_DEVICE void turn() {
    u8 *const present = shared + Parity * kStageBytes, *const next = shared + (1 - Parity) * kStageBytes;
    __builtin_amdgcn_sched_barrier(0);
    late.read(present, 1);
    staged[1 - Parity].deposit(next);
    const Column column = loader.advance();
    sums.add(early);
    interleave<kLdsRead, kReads, Sums::kInstructions / (kReads + kLoads)>();
    interleave<kLdsWrite, kLoads, 1>();
    __builtin_amdgcn_sched_barrier(0);
    sync_block();
    __builtin_amdgcn_sched_barrier(0);
    early.read(next, 0);
    loader.fetch(staged[1 - Parity], column);
    sums.add(late);
    interleave<kLdsRead, kReads, Sums::kInstructions / (kReads + kLoads)>();
    interleave<kGlobalRead, kLoads, 1>();
    __builtin_amdgcn_sched_barrier(0);
  }
};

RC_KERNEL(kBlockThreads, RC_WAVES_A_SIMD)
RC_NAME(const void* x, const void* w, void* y, LargeShape shape, Epilogue epilogue) {
  RC_SHARED Chunk memory[kSharedBytes / kChunkBytes];
  u8* const shared = reinterpret_cast<u8*>(memory);
  const Place place = place_of_block(shape);
  const u32 chunks = lesser(shape.part_chunks, shape.chunks - place.part * shape.part_chunks);

  Pipeline pipeline(x, w, shape, place, shared);
  pipeline.run((chunks + kRowChunks - 1) / kRowChunks);
  sync_block();
  Writer(shape, place, y, shared).write(pipeline.sums, epilogue);
}

}  // namespace rc::large
