// Reads weights from a pipeline stage into registers, for the main loops that decode them.
#pragma once
#include "wgmma_pipeline.cuh"

// A thread's share of wgmma's 64-row operand for one K step: four registers for each of its four
// instructions. Register r + 2 * h belongs to `fragment_row(r)`, and to half h of the instruction's
// 32 bytes of K. Within that half, lane q of a quad holds bytes 4q to 4q + 3.
using Fragments = u32[4][4];

DEVICE int quad_lane() { return threadIdx.x % 4; }

// Returns its argument. ptxas would recompute a cheap value in every iteration of a loop to save a
// register, but it cannot repeat a shuffle.
DEVICE u32 keep_in_register(u32 value) { return __shfl_sync(WHOLE_WARP, value, threadIdx.x); }

// A consumer thread's two rows of the weights. `r` is 0 or 1, as for `fragment_row`.
class WeightRows {
 public:
  // Reads count from chunk `first_chunk` of a row's codes, and byte `first_scale` of its scales.
  DEVICE WeightRows(const Arguments& args, const WorkTile& tile, int first_chunk, int first_scale)
      : code_offset(
            keep_in_register(fragment_row(0) * 128 + (fragment_row(0) % 8 ^ first_chunk) * 16)) {
    // The two rows need an offset each only if their skews may differ.
    FOR_UNROLLED (int r = 0; r < (SKEWED_SCALES ? 2 : ROW_SCALES > 0); ++r)
      scale_offsets[r] = keep_in_register(fragment_row(0) * SCALE_PITCH + first_scale +
                                          skew_of(weight_scale_row(args, tile, fragment_row(r))));
  }

  // 16 bytes of codes. `chunk` must share no bit with `first_chunk`, so that the swizzle's XOR also
  // adds them. The stage is inside the XOR on purpose: otherwise the compiler would hoist the
  // offset of every chunk out of the main loop, each into a register of its own.
  DEVICE uint4 codes(int stage, int r, int chunk) const {
    return *(const uint4*)(shared + (offset_of(SHARED.codes, stage) + code_offset ^ chunk * 16) +
                           r * FRAGMENT_ROW_GAP * 128);
  }

  // Word `index` of the codes, where `first_chunk` is 0.
  DEVICE u32 word(int stage, int r, int index) const {
    return *(const u32*)(shared + (offset_of(SHARED.codes, stage) + code_offset ^ index * 4) +
                         r * FRAGMENT_ROW_GAP * 128);
  }

  // 1, 2 or 4 bytes of scales, from byte `first` on.
  template <int BYTES>
  DEVICE u32 scales(int stage, int r, int first = 0) const {
    const u8* const from = shared + SHARED.scales.offset + stage * SHARED.scales.stride +
                           scale_offsets[SKEWED_SCALES * r] + r * FRAGMENT_ROW_GAP * SCALE_PITCH +
                           first;
    if constexpr (!SKEWED_SCALES && BYTES > 1)
      return BYTES == 4 ? *(const u32*)from : *(const u16*)from;
    u32 bytes = 0;
    FOR_UNROLLED (int i = 0; i < BYTES; ++i) bytes |= from[i] << 8 * i;
    return bytes;
  }

 private:
  u32 code_offset, scale_offsets[2];
};
