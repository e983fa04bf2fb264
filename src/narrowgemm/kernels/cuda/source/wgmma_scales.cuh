// The base classes of the decoders in wgmma_decoders.cuh. Those for one-byte block scales turn each
// weight stage's scales into the pairs that `apply_scale` takes.
#pragma once
#include "wgmma_running_scale.cuh"

// What a decoder has unless it says otherwise.
struct DecoderDefaults {
  static constexpr int LAST_READING_STEP = STEPS - 1;
  static constexpr int STEP_STRIDE = STEP_BYTES, INSTRUCTION_STRIDE = 32;
  static constexpr bool RESCALES = false;

  DEVICE static WeightRows weight_rows(const Arguments& args, const WorkTile& tile) {
    return WeightRows(args, tile, 0, 0);
  }
};

// For folded scales, or none: keeps PAIRS pairs of them, for each of the thread's two rows.
template <int PAIRS>
class FoldedScales : public DecoderDefaults {
 public:
  DEVICE FoldedScales(const Arguments& args, const Task& task, const Rescaler& rescaler) {
    const WorkTile& tile = task.tile;
    FOR_UNROLLED (int r = 0; r <= SCALE_PER_WEIGHT_ROW; ++r) {
      lifts[r] = rescaler.lift(args, tile, weight_row(args, tile, fragment_row(r)));
      if constexpr (B.has_global) lifts[r] = keep_in_register(lifts[r]);
    }
  }

  DEVICE void begin_stage(const WeightRows& rows, int stage) {
    FOR_UNROLLED (int r = 0; r < 2; ++r) {
      const u32 bytes = FOLDS_SCALES ? rows.scales<2 * PAIRS>(stage, r) : 0;
      FOR_UNROLLED (int i = 0; i < PAIRS; ++i)
        scales[r][i] = decode_scale_pair(bytes, i, lifts[SCALE_PER_WEIGHT_ROW * r]);
    }
  }

 protected:
  u32 scales[2][PAIRS];

 private:
  u32 lifts[2];
};

// The same for RELATIVE_SCALES. The largest scale of a row's K block becomes its running scale.
template <int PAIRS>
class RelativeScales : public DecoderDefaults {
 public:
  static constexpr bool RESCALES = true;
  RunningScales running;

  DEVICE RelativeScales(const Arguments& args, const Task& task, const Rescaler&)
      : whole_rows(args, task.tile, 0, 0) {}

  DEVICE void begin_stage(const WeightRows& rows, int stage) {
    FOR_UNROLLED (int r = 0; r < 2; ++r) {
      const auto [least, largest] = scale_range(stage, r);
      const u32 bytes = rows.scales<2 * PAIRS>(stage, r);
      FOR_UNROLLED (int i = 0; i < PAIRS; ++i)
        scales[r][i] = relative_scale_pair(__byte_perm(bytes, 0, i ? 0x4342 : 0x4140), largest);
      // Blocks of zeros often have a tiny scale. It must neither count as too far below the
      // largest, nor become the running scale.
      const int least_exact = largest - RELATIVE_BINADES, suspect = max(least_exact, TINY);
      const int least_used = least < suspect ? least_scale_in_use(suspect, stage, r) : least;
      running.change(r, least_used == NONE ? 0.f : __int_as_float(largest << 23));
      if (least_used < least_exact) running.give_up(r);
    }
  }

 protected:
  u32 scales[2][PAIRS];

 private:
  static constexpr int TINY = 64, NONE = 256;  // as E8M0 codes
  WeightRows whole_rows;

  // The least and the largest of the row's E8M0 codes. The largest is at least 1, a normal float.
  DEVICE int2 scale_range(int stage, int r) const {
    u32 least = 0x00FF00FF, largest = 0x00010001;  // two of each
    FOR_UNROLLED (int first = 0; first < ROW_SCALES; first += 4) {
      const u32 bytes = whole_rows.scales<4>(stage, r, first);
      FOR_UNROLLED (int i = 0; i < 2; ++i) {
        const u32 two = __byte_perm(bytes, 0, i ? 0x4342 : 0x4140);
        least = __vminu2(least, two), largest = __vmaxu2(largest, two);
      }
    }
    return {int(min(least & 0xFFFF, least >> 16)), int(max(largest & 0xFFFF, largest >> 16))};
  }

  // The least again, or NONE, leaving out blocks of zeros whose code is below `suspect`.
  DEVICE int least_scale_in_use(int suspect, int stage, int r) const {
    constexpr int WORDS = SCALE_BLOCK_K * B.element.bits / 32;  // in a block
    int least = NONE;
    FOR_ROLLED (int block = 0; block < ROW_SCALES; ++block) {
      const int code = whole_rows.scales<1>(stage, r, block);
      u32 is_used = code >= suspect;
      FOR_UNROLLED (int i = 0; i < WORDS; ++i)
        is_used |= magnitudes_in(whole_rows.word(stage, r, block * WORDS + i), i);
      if (is_used) least = min(least, code);
    }
    return least;
  }
};

template <int PAIRS>
using ByteScales = Select<RELATIVE_SCALES, RelativeScales<PAIRS>, FoldedScales<PAIRS>>;
