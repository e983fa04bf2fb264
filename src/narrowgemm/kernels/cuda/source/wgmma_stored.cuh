// The main loop for FP8 times FP8, which tensor cores read from shared memory as it is stored.
//
// Here tokens take the 64-row side, so that a thread needs the scales of only two of them for each
// instruction. The sums of every 128 of K are scaled, and added up in fp32.
#pragma once
#include "wgmma_pipeline.cuh"

// A team multiplies a slab of tokens by a part of the channels at once.
constexpr int SLAB = TEAM_THREADS / 2, SLABS = COLUMNS / SLAB;
constexpr int PART = CHANNELS < 128 ? CHANNELS : 128;
// Channels that share a scale. Gate and up lie in different blocks.
constexpr int BAND_CHANNELS = B.scaling != Scaling::stepped ? CHANNELS
                              : GATING == Gating::halves    ? CHANNELS / 2
                                                            : PART;
constexpr int BANDS = CHANNELS / BAND_CHANNELS;

constexpr bool STEPPED = A.scaling == Scaling::stepped || B.scaling == Scaling::stepped;

// Where scales change along K, lane q of a quad loads those of step q, of every four.
struct StepScales {
  float tokens[SLABS][2], weights[BANDS];

  DEVICE StepScales(const Arguments& args, const Work& work, int first_step, int slabs) {
    const int k = min((first_step + int(threadIdx.x % 4)) * STEP_K, args.k - 1);
    FOR_UNROLLED (int i = 0; i < 2 * slabs; ++i) {
      const int row = column_row(args, work, i / 2 * SLAB + own_row(i % 2));
      tokens[i / 2][i % 2] = late_scale(args.a, A, work.group, row, k);
    }
    FOR_UNROLLED (int band = 0; band < BANDS; ++band) {
      const int row = min(weight_row(args, work, band * BAND_CHANNELS), args.n - 1);
      weights[band] =
          B.scaling == Scaling::stepped ? late_scale(args.b, B, work.group, row, k) : 1.f;
    }
  }
};

// What multiplies each band's sums, for one slab. The boost comes first, so that two tiny scales do
// not underflow.
using Factors = float[BANDS][2];

DEVICE void combine(Factors (&factors)[SLABS], const StepScales& scales, int slabs) {
  FOR_UNROLLED (int slab = 0; slab < slabs; ++slab)
    FOR_UNROLLED (int i = 0; i < 2 * BANDS; ++i)
      factors[slab][i / 2][i % 2] =
          scales.weights[i / 2] * power_of_two(BOOST) * scales.tokens[slab][i % 2];
}

// `first` is the part's first channel. `meanwhile` is called while the tensor cores work, and
// `release` once they have read shared memory.
template <class Meanwhile, class Release>
DEVICE void multiply_part(float* sums, float (&partial)[PART / 2], bool adds, u32 tokens, u32 codes,
                          const Factors& held, int step, int first, Meanwhile meanwhile,
                          Release release) {
  wgmma_fence();
  wgmma_four<PART>(partial, adds, tokens, codes + first * (128 / 16));
  wgmma_commit();
  Factors factors;
  FOR_UNROLLED (int band = first / BAND_CHANNELS; band * BAND_CHANNELS < first + PART; ++band)
    FOR_UNROLLED (int lower = 0; lower < 2; ++lower)
      pin(factors[band][lower] =
              STEPPED ? __shfl_sync(WHOLE_WARP, held[band][lower], step, 4) : held[band][lower]);
  meanwhile();
  wgmma_wait<0>();
  FOR_UNROLLED (float& sum : partial) pin(sum);
  release();
  FOR_UNROLLED (int i = 0; i < PART / 2; ++i)
    pin(sums[i] += partial[i] * factors[(first + 2 * i) / BAND_CHANNELS][i / 2 % 2]);
}

// While one warpgroup adds up, another has the tensor cores, and all else waits for a shadow of
// theirs. A warpgroup with no tokens only keeps pace.
template <int LIVE_SLABS>
DEVICE void multiply_slabs(float (&sums)[SUMS], Rings& rings, const Arguments& args,
                           const Task& task) {
  static_assert(WEIGHT_STAGES == TOKEN_STAGES, "the rings move as one");
  const int steps = task.stages();
  if (steps <= 0) return;
  const auto release = [&] { rings.release_weights(), release_tokens(rings.tokens.empty()); };
  StepScales next(args, task.work, task.first, LIVE_SLABS);
  Factors factors[SLABS];
  float partial[PART / 2] = {};
  if constexpr (!STEPPED) combine(factors, next, LIVE_SLABS);
  FOR_ROLLED (int step = 0; step < steps; ++step, rings.weights.advance()) {
    rings.tokens = {rings.weights.stage, rings.weights.phase};
    const u32 tokens = uniform(rings.token_place() + team_thread() / 128 * (64 * 128 / 16));
    const u32 codes = uniform(rings.code_place());
    const bool takes_scales = STEPPED && step % 4 == 0;
    if (takes_scales) combine(factors, next, LIVE_SLABS);
    wait(rings.weights.full(), rings.weights.phase);
    rings.wait_for_tokens();
    if constexpr (!LIVE_SLABS) __syncwarp(), release();
    FOR_UNROLLED (int slab = 0; slab < LIVE_SLABS; ++slab)
      FOR_UNROLLED (int first = 0; first < CHANNELS; first += PART)
        multiply_part(
            sums + (slab * CHANNELS + first) / 2, partial, never(args),
            tokens + slab * SLAB * (128 / 16), codes, factors[slab], step, first,
            [&] {
              if (takes_scales && !slab && !first)
                next = StepScales(args, task.work, task.first + step + 4, LIVE_SLABS);
            },
            [&] {
              if (slab == LIVE_SLABS - 1 && first + PART == CHANNELS) release();
            });
  }
}

template <int MOST_SLABS = SLABS>
DEVICE void multiply_task(float (&sums)[SUMS], Rings& rings, const Arguments& args,
                          const Task& task, const Product& product) {
  if constexpr (MOST_SLABS > (TEAM_THREADS == 128) && WIDTH_STEP < COLUMNS)
    if (uniform(task.width - int(team_thread() / 128 * 64)) <= (MOST_SLABS - 1) * SLAB)
      return multiply_task<MOST_SLABS - 1>(sums, rings, args, task, product);
  multiply_slabs<MOST_SLABS>(sums, rings, args, task);
}
