// Implicit GEMM that brings each input pixel into shared memory once for all filter taps, from either layout.
//
// A tile's patch is every input pixel under its windows. For each tap, each lane points `ldmatrix` at the pixel that it
// needs, or at zeros if that is padding, so any stride, dilation or edge costs the same.
#include "hopper/patch_loaders.cuh"
#include "hopper/roles.cuh"

using namespace rc;

using Team = ForwardRoles<GROUPS>;

// What a lane needs in order to find one output pixel's inputs.
struct Reader {
  u32 corner;  // of its window, in bytes from the patch's start
  u32 inside;  // a bit for each tap that is not padding: those of W, then of H, then of D

  RC_DEVICE void aim(u32 pixel, const Tile& tile, const PatchShape& shape) {
    const int flat = tile.locate(pixel, shape), rows_down = quotient(pixel, shape.columns) * shape.axis[1].stride;
    const Window window = window_of(greater(flat, 0), shape.axis);
    const int position = origin_of(window, shape.axis) - origin_of(tile.window, shape.axis) -
                         rows_down * (shape.axis[0].inputs - shape.pitch);
    corner = position * ROW + fragment_byte();
    inside = 0;
    u32 first_bit = 1;
    RC_UNROLL for (int i = 0; i < 3; ++i) {
      const Axis& axis = shape.axis[i];
      inside |= (first_bit << taps_before(axis.inputs, window.corner[i], axis)) -
                (first_bit << taps_before(0, window.corner[i], axis));
      first_bit <<= axis.taps.value;
    }
    if (flat < 0) inside = 0;
  }

  // Padding reads zeros from the banks that the pixel would have had, so it adds no conflict.
  RC_DEVICE u32 address(u32 tap_address, u32 tap_bits, u32 zeros, const PatchShape& shape) const {
    const u32 real = patch_address(corner + tap_address, shape);
    return (inside & tap_bits) == tap_bits ? real : zeros | real % kZeroBytes;
  }
};

// Half of a step's products. While they run, the other half's fragments are free to be loaded.
template <int Half, class Way>
RC_DEVICE void multiply_half(Sums (&sums)[BLOCKS], u32 (&fragments)[BLOCKS * kSlices][4], const u32 (&rows)[BLOCKS],
                             u64 weights, u32 add) {
  constexpr int kProducts = BLOCKS * kSlices, kBegin = Half * (kProducts / 2), kEnd = Half ? kProducts : kProducts / 2;
  static_assert(kSplit || kProducts > 1, "a step needs two products to overlap its loads");
  RC_UNROLL for (int i = kBegin; i < kEnd; ++i) ldmatrix(fragments[i], rows[i % BLOCKS] ^ i / BLOCKS * kSliceBytes);
  wgmma_fence();
  RC_UNROLL for (int i = kBegin; i < kEnd; ++i)
      wgmma<Way::kTransposed>(sums[i % BLOCKS], fragments[i], weights + i / BLOCKS * Way::kSliceStep, add | i / BLOCKS);
  wgmma_commit_group();
  wgmma_wait_group<1>();
}

class Multiplier {
 public:
  RC_DEVICE Multiplier(const Shared& shared, const PatchShape& shape) : shared_(shared), shape_(shape) {}

  template <class Way> RC_DEVICE void sum_tile(Sums (&sums)[BLOCKS], const Reader (&readers)[BLOCKS]) {
    const Axis &across = shape_.axis[0], &down = shape_.axis[1];
    const u32 first_row_bit = 1u << across.taps.value, first_layer_bit = first_row_bit << down.taps.value;
    const u32 column_bytes = across.dilation.value * ROW, row_bytes = down.dilation.value * shape_.pitch * ROW;
    const int layer_taps = across.taps.value * down.taps.value;
    if constexpr (kSplit) clear(sums);
    started_ = false;
    RC_ROLLED for (u32 layer = 0; layer < shape_.axis[2].taps.value; ++layer) {
      RC_ROLLED for (int block = 0; block < shape_.channel_blocks; ++block, patch_.advance(shape_.stages)) {
        u32 row_address = shared_.patches + patch_.slot * shape_.stage_bytes, address = row_address;
        u32 column_bit = 1, row_bit = first_row_bit;
        shared_.patch_full[patch_.slot].wait(patch_.parity);
        RC_ROLLED for (int tap = 0; tap < layer_taps; ++tap) {
          u32 rows[BLOCKS];
          RC_UNROLL for (int i = 0; i < BLOCKS; ++i) rows[i] =
              readers[i].address(address, column_bit | row_bit | first_layer_bit << layer, shared_.zeros, shape_);
          step<Way>(sums, rows);
          column_bit *= 2, address += column_bytes;
          if (column_bit == first_row_bit)
            column_bit = 1, row_bit *= 2, row_address += row_bytes, address = row_address;
        }
        shared_.patch_empty[patch_.slot].arrive_once_a_warp();
      }
    }
    if constexpr (!kSplit) {
      wgmma_wait_group<0>();
      release_weights();
      pin(sums);
    }
  }

 private:
  RC_DEVICE void release_weights() const {
    if (!shape_.resident) shared_.weights_empty[previous_weights_].arrive_once_a_warp();
  }

  template <class Way> RC_DEVICE void step(Sums (&sums)[BLOCKS], const u32 (&rows)[BLOCKS]) {
    const u32 weights = shared_.weights + weights_.slot * kWeightStepBytes;
    if (!shape_.resident || !weights_.parity) shared_.weights_full[weights_.slot].wait(weights_.parity);
    if constexpr (kSplit) {
      RC_UNROLL for (int block = 0; block < BLOCKS; ++block) add_split_products(sums[block], rows[block], weights);
      previous_weights_ = weights_.slot;
      release_weights();
    } else {
      multiply_half<0, Way>(sums, fragments_, rows, Way::descriptor(weights), started_);
      if (started_) release_weights();
      multiply_half<1, Way>(sums, fragments_, rows, Way::descriptor(weights), started_);
      previous_weights_ = weights_.slot;
    }
    started_ = true;
    // Resident weights have no second lap to wait for.
    if (++weights_.slot == shape_.weight_slots)
      weights_.slot = 0, weights_.parity = shape_.resident | (weights_.parity ^ 1);
  }

  const Shared& shared_;
  const PatchShape& shape_;
  Cursor patch_, weights_;
  u32 previous_weights_ = 0, started_;
  u32 fragments_[BLOCKS * kSlices][4];
};

RC_DEVICE void consume(const Shared& shared, const PatchShape& shape, const Output& output, int warp) {
  const int group = warp / kGroupWarps, first = group * kGroupPixels;
  Multiplier multiplier(shared, shape);
  Writer writer(output, shared.staging, group);
  Sums sums[BLOCKS] = {};  // ptxas 12 serialises wgmma over sums that start undefined.
  for (int index = blockIdx.x; index < shape.tiles; index += gridDim.x) {
    const Tile tile(index, shape, output);
    const auto place_of = [&](int pixel) { return tile.locate(first + pixel, shape); };
    writer.prepare(tile.filter, output.channels);
    writer.prefetch_residual(tile.filter, place_of);

    // Find each lane's windows in the patch.
    Reader readers[BLOCKS];
    RC_UNROLL for (int i = 0; i < BLOCKS; ++i) {
      readers[i].aim(first + i * kBlockPixels + warp % kGroupWarps * kWarpPixels + fragment_pixel(), tile, shape);
    }

    // Multiply. Odd warpgroups can start a tile behind, so that from then on one stores while another multiplies.
    const bool stagger = shape.staggered && index == blockIdx.x;
    if (stagger && group % 2) shared.head_start.wait(0);
    if (kMayTranspose && shape.transposed) multiplier.sum_tile<TransposedWeights>(sums, readers);
    else multiplier.sum_tile<PlainWeights>(sums, readers);
    if (stagger && warp == 0) shared.head_start.arrive_once_a_warp();

    // Epilogue.
    const Rows rows =
        shape.flat ? Rows::of_planes(output, tile.first_pixel + first) : Rows{shape.columns, u32(first), tile.columns};
    writer.write(sums, tile.filter, place_of, rows);
  }
}

RC_KERNEL(Team::kThreads, 1)
hopper_patch(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w,
             const __grid_constant__ PatchShape shape, const __grid_constant__ Output output) {
  // Set up, while the kernel before this one may still run.
  constexpr int kMultiplyingWarps = GROUPS * kGroupWarps;
  const Shared shared(shape);
  const int warp = warp_index(), thread = threadIdx.x;
  if (thread < shape.stages)
    shared.patch_full[thread].init(kTransposes ? shape.planar.batches : 1),
        shared.patch_empty[thread].init(kMultiplyingWarps);
  if (thread < shape.weight_slots)
    shared.weights_full[thread].init(1), shared.weights_empty[thread].init(kMultiplyingWarps);
  if (thread < kZeroBytes / kChunk) shared_at<uint4>(shared.zeros + thread * kChunk) = {};
  if (thread == kMultiplyingWarps * kWarp) shared.head_start.init(1), prefetch_tensormap(x), prefetch_tensormap(w);
  fence_mbarrier_init();
  __syncthreads();
  griddepcontrol_wait();

  if (warp >= kMultiplyingWarps) {  // Producers: one warp for the weights, the others for the patches.
    Team::become_producer();
    const int loader = warp - kMultiplyingWarps - 1;
    if (loader < 0) {
      if (lane_index() == 0) load_weights(shared, w, shape, output);
    } else if constexpr (kTransposes) {
      transpose_patches(shared, shape, output, BatchLoader(loader, Team::kLoadingGroups * kGroupWarps - 1));
    } else if (loader == 0 && lane_index() == 0) {
      copy_patches(shared, x, shape, output);
    }
  } else {  // Consumers: ldmatrix and wgmma, then the epilogue.
    Team::become_consumer();
    consume(shared, shape, output, warp);
  }
}
