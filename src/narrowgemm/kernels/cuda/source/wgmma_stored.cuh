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
constexpr int BAND_CHANNELS = B.scaling != Scaling::per_k_block ? CHANNELS
                              : GATING == Gating::halves        ? CHANNELS / 2
                                                                : PART;
constexpr int BANDS = CHANNELS / BAND_CHANNELS;

constexpr bool STEPPED = A.scaling == Scaling::per_k_block || B.scaling == Scaling::per_k_block;

// Finding these addresses outlasts an instruction's shadow, but two slabs leave no room to keep
// them.
struct ScaleRows {
  LateScales tokens[SLABS][2], weights[BANDS];

  DEVICE ScaleRows(const Arguments& args, const Work& work, int slabs) {
    FOR_UNROLLED (int i = 0; i < 2 * slabs; ++i) {
      const int row = column_row(args, work, i / 2 * SLAB + own_row(i % 2));
      tokens[i / 2][i % 2] = LateScales::of(args.a, A, work.group, row);
    }
    FOR_UNROLLED (int band = 0; band < BANDS; ++band) {
      const int row = min(weight_row(args, work, band * BAND_CHANNELS), args.n - 1);
      weights[band] = LateScales::of(args.b, B, work.group, row);
    }
  }
};

// Where scales change along K, lane q of a quad loads those of step q, of every four.
struct StepScales {
  float tokens[SLABS][2], weights[BANDS];

  DEVICE StepScales(const Arguments& args, const ScaleRows& rows, int first_step, int slabs) {
    const int k = min((first_step + int(threadIdx.x % 4)) * STEP_K, args.k - 1);
    FOR_UNROLLED (int i = 0; i < 2 * slabs; ++i)
      tokens[i / 2][i % 2] = rows.tokens[i / 2][i % 2].at(args.a, A, k);
    FOR_UNROLLED (int band = 0; band < BANDS; ++band)
      weights[band] = B.scaling == Scaling::per_k_block ? rows.weights[band].at(args.b, B, k) : 1.f;
  }
};

// What multiplies each band's sums, for one slab. The boost comes first, so that two tiny scales do
// not underflow.
using Factors = float[BANDS][2];

DEVICE void combine(Factors (&factors)[SLABS], const StepScales& scales, int slabs) {
  FOR_UNROLLED (int slab = 0; slab < slabs; ++slab)
    FOR_UNROLLED (int i = 0; i < 2 * BANDS; ++i)
      pin(factors[slab][i / 2][i % 2] =
              scales.weights[i / 2] * power_of_two(BOOST) * scales.tokens[slab][i % 2]);
}

// `first` is the part's first channel. `meanwhile` is called while the tensor cores work, and
// `release` once they have read shared memory.
template <class Meanwhile, class Release>
DEVICE void multiply_part(float* sums, float (&partial)[PART / 2], bool adds, u64 tokens, u64 codes,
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
  const int steps = task.stages();
  if (steps <= 0) return;
  TokenRing& ring = rings.tokens;
  const u32 own_tokens = uniform(wgmma_place(TOKENS_AT) + team_thread() / 128 * (64 * 128 / 16));
  u32 stage = uniform(ring.stage);
  const int first_step = SPLITS_K ? task.first : 0;
  const ScaleRows kept(args, task.work, LIVE_SLABS);
  const auto rows = [&] { return SLABS == 1 ? kept : ScaleRows(args, task.work, LIVE_SLABS); };
  StepScales next(args, kept, first_step, LIVE_SLABS);
  float partial[PART / 2] = {};
  // Unrolled, since even a predicated use of `next` would make each step wait for its loads.
  constexpr int RUN = STEPPED ? 4 : 1;
  FOR_ROLLED (int done = 0; done < steps; done += RUN) {
    Factors factors[SLABS];
    combine(factors, next, LIVE_SLABS);
    FOR_UNROLLED (int step = 0; step < RUN; ++step) {
      if (step && done + step >= steps) break;
      const u64 tokens = wgmma_descriptor(own_tokens + stage * (TOKEN_BYTES / 16));
      const u64 codes = wgmma_descriptor(wgmma_place(0) + stage * (CODE_BYTES / 16));
      const u32 empty = ring.empty();
      rings.wait_for_tokens();
      if constexpr (!LIVE_SLABS) ring.advance(), release_tokens(uniform(empty));
      FOR_UNROLLED (int slab = 0; slab < LIVE_SLABS; ++slab)
        FOR_UNROLLED (int first = 0; first < CHANNELS; first += PART) {
          const bool is_last = slab == LIVE_SLABS - 1 && first + PART == CHANNELS;
          multiply_part(
              sums + (slab * CHANNELS + first) / 2, partial, never(args),
              tokens + slab * SLAB * (128 / 16), codes, factors[slab], step, first,
              [&] {
                if (is_last) ring.advance(), stage = uniform(ring.stage);
                // As a branch, it cannot be scheduled between the instructions just issued.
                if (is_last && STEPPED && !step && done + RUN < steps)
                  next = StepScales(args, rows(), first_step + done + RUN, LIVE_SLABS);
              },
              [&] {
                if (is_last) release_tokens(empty);
              });
        }
    }
  }
}

template <int MOST_SLABS = SLABS>
DEVICE void multiply_task(float (&sums)[SUMS], Rings& rings, const Arguments& args,
                          const Task& task, const Product& product) {
  if constexpr (MOST_SLABS > (TEAM_THREADS == 128) && ADAPTS)
    if (uniform(task.width - int(team_thread() / 128 * 64)) <= (MOST_SLABS - 1) * SLAB)
      return multiply_task<MOST_SLABS - 1>(sums, rings, args, task, product);
  multiply_slabs<MOST_SLABS>(sums, rings, args, task);
}
