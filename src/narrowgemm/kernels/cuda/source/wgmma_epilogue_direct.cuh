// The epilogue of an M-grouped tile with at most 16 rows. So few results do not repay two barriers
// and a trip through shared memory, so each thread stores its own, two bytes at a time.
#pragma once
#include "wgmma_epilogue.cuh"

constexpr bool STORES_DIRECTLY = HAS_SMALL_GROUPS && HAS_16_BIT_RESULT && !TOKENS_ARE_WGMMA_ROWS &&
                                 (!GATED || GATES_IN_REGISTERS);

// Recomputes those of two tokens' values, in the order of the accumulators, that are not finite.
// The loop is rolled, and rotates them, as in `Epilogue::recompute_overflows`.
DEVICE void recompute_four(const Arguments& args, const WorkTile& tile, const Rescaler& rescaler,
                           const int (&a_rows)[2], const int (&b_rows)[2], float (&values)[4]) {
  FOR_ROLLED (int i = 0; i < 4; ++i) {
    const int a_row = i % 2 ? a_rows[1] : a_rows[0], b_row = i / 2 ? b_rows[1] : b_rows[0];
    float value = values[0];
    if (!is_finite(value)) value = rescaler.recompute(args, tile, a_row, b_row, value);
    values[0] = values[1], values[1] = values[2], values[2] = values[3], values[3] = value;
  }
}

template <Type TYPE = OUT.data>
DEVICE void store_directly(const Arguments& args, const WorkTile& tile, const Rescaler& rescaler,
                           const Accumulators& acc) {
  const int rows = warp_uniform(tile.rows), column = tile.out_column + fragment_row(0);
  int b_rows[2];
  FOR_UNROLLED (int r = 0; r < 2; ++r)
    b_rows[r] = min(weight_row(args, tile, fragment_row(r)), args.n - 1);
  FOR_UNROLLED (int first = 0; first < THREAD_ACCUMULATORS; first += 4) {
    if (accumulator_offset(first).m >= rows) break;
    const int m = accumulator_coordinates(first).m;
    int a_rows[2];  // or -1, where the product is zero
    float values[4], nan_if_any = 0.f;
    FOR_UNROLLED (int i = 0; i < 2; ++i) {
      a_rows[i] = m + i < tile.live_rows ? a_row_of(args, tile.out_row + m + i) : -1;
      FOR_UNROLLED (int r = 0; r < 2; ++r) {
        float& value = values[2 * r + i] = 0.f;
        if (a_rows[i] >= 0)
          value = rescaler.apply(args, tile, a_rows[i], b_rows[r], acc[first + 2 * r + i]);
        nan_if_any = fmaf(value, 0.f, nan_if_any);
      }
    }
    if (MAY_OVERFLOW && nan_if_any != 0.f)
      recompute_four(args, tile, rescaler, a_rows, b_rows, values);
    FOR_UNROLLED (int i = 0; i < 2; ++i) {
      if (m + i >= rows) break;
      u32 pair = 0;
      if (m + i < tile.live_rows) {
        const float low = add_bias(args, tile, b_rows[0], values[i]),
                    high = add_bias(args, tile, b_rows[1], values[2 + i]);
        pair = GATED ? round_pair<TYPE>(apply_gate(args, low, high), 0.f)
                     : round_pair<TYPE>(activate<EPILOGUE.activation>(low, 1.f),
                                        activate<EPILOGUE.activation>(high, 1.f));
      }
      u16* const to = (u16*)args.out.data.at(tile.group, tile.out_row + m + i) + column;
      if (column < out_columns(args)) to[0] = pair;
      if (!GATED && column + FRAGMENT_ROW_GAP < args.n) to[FRAGMENT_ROW_GAP] = pair >> 16;
    }
  }
}
