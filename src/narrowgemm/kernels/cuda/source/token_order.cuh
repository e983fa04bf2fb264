// Permutes tokens along K to match the order in which FP4 weights are cheapest to decode.
//
// A dot product does not depend on the order of its terms, as long as both operands use the same
// one. The weights stay in checkpoint order, so it is the tokens that move.
#pragma once
#include "types.cuh"

// Eight 16-bit values of a token, re-paired as `decode_fp4_word` pairs their weights:
//
//   01 23 45 67  ->  04 15 26 37
DEVICE uint4 pair_like_weights(uint4 v) {
  return {__byte_perm(v.x, v.z, 0x5410), __byte_perm(v.x, v.z, 0x7632),
          __byte_perm(v.y, v.w, 0x5410), __byte_perm(v.y, v.w, 0x7632)};
}

// The permutation for wgmma, within each 256 of K. Lane q of a quad decodes quarter q of those
// weights, and wgmma multiplies its pairs with word q of each 16-byte chunk of tokens. So, given
// the chunks at the same place in the four quarters, pair p of chunk q becomes word q of chunk p.
DEVICE void transpose_pairs(uint4 (&chunks)[4]) {
  uint4 v[4];
  FOR_UNROLLED (int q = 0; q < 4; ++q) v[q] = pair_like_weights(chunks[q]);
  FOR_UNROLLED (int p = 0; p < 4; ++p)
    chunks[p] = {(&v[0].x)[p], (&v[1].x)[p], (&v[2].x)[p], (&v[3].x)[p]};
}
