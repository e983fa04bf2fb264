// Reorders tokens along K so that FP4 weights can be decoded as they come. The order along K is
// free, as long as both sides follow it.
#pragma once
#include "types.cuh"

// Eight values of a token, paired as `decode_word` pairs their weights.
DEVICE uint4 pair_like_weights(uint4 v) {
  return {__byte_perm(v.x, v.z, 0x5410), __byte_perm(v.x, v.z, 0x7632),
          __byte_perm(v.y, v.w, 0x5410), __byte_perm(v.y, v.w, 0x7632)};
}

// Under wgmma, lane q of a quad decodes quarter q of 256 weights, and meets word q of every chunk
// of tokens. So of the same chunk in each quarter, pair p of quarter q becomes word q of chunk p.
DEVICE void transpose_pairs(uint4 (&chunks)[4]) {
  uint4 v[4];
  FOR_UNROLLED (int q = 0; q < 4; ++q) v[q] = pair_like_weights(chunks[q]);
  FOR_UNROLLED (int p = 0; p < 4; ++p)
    chunks[p] = {(&v[0].x)[p], (&v[1].x)[p], (&v[2].x)[p], (&v[3].x)[p]};
}
