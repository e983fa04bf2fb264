// How the main loops that decode or rebase weights fetch them from a stage into registers.
#pragma once
#include "wgmma_pipeline.cuh"

// The assembler would work a cheap value out anew in each turn of a loop, but keeps a shuffled one.
DEVICE u32 kept(u32 value) { return __shfl_sync(WHOLE_WARP, value, threadIdx.x); }

// Reads a math thread's two rows of weights, from its own chunk of codes and byte of scales on.
class OwnRows {
 public:
  DEVICE OwnRows(const Arguments& args, const Work& work, int own_chunk, int own_scale)
      : codes_at(kept(own_row(0) * 128 + (own_row(0) % 8 ^ own_chunk) * 16)) {
    FOR_UNROLLED (int lower = 0; lower < (SKEWED ? 2 : FOLDS_SCALES); ++lower)
      scales_at[lower] = kept(own_row(0) * SCALE_PITCH + own_scale +
                              skew_of(scale_source(args, work, own_row(lower))));
  }

  // `chunk` shares no bit with the thread's own. With the stage inside the XOR, the compiler cannot
  // keep each chunk's offset in a register.
  DEVICE uint4 codes(int stage, int lower, int chunk) const {
    return *(const uint4*)(shared + (stage * CODE_BYTES + codes_at ^ chunk * 16) + lower * 8 * 128);
  }

  template <int BYTES>
  DEVICE u32 scales(int stage, int lower, int first = 0) const {
    const u8* const own = shared + SCALES_AT + stage * SCALE_BYTES + scales_at[SKEWED * lower] +
                          lower * 8 * SCALE_PITCH + first;
    if constexpr (!SKEWED) return BYTES == 4 ? *(const u32*)own : *(const u16*)own;
    u32 bytes = 0;
    FOR_UNROLLED (int i = 0; i < BYTES; ++i) bytes |= own[i] << 8 * i;
    return bytes;
  }

 private:
  u32 codes_at, scales_at[2];
};
