// The register vectors that AMD's matrix instructions take.
#pragma once
#include "portable/tile.h"

namespace rc {

template <class T, int N> using Vector = T __attribute__((ext_vector_type(N)));

// Piece `index` of some words, when they are cut into pieces of type To.
template <class To, int Words> RC_DEVICE To piece(const Pack<u32, Words>& words, int index) {
  return __builtin_bit_cast(Pack<To, 4 * Words / sizeof(To)>, words).at[index];
}

template <class S, int N> RC_DEVICE Vector<S, N> as_vector(const S (&values)[N]) {
  Vector<S, N> vector;
  RC_UNROLL for (int i = 0; i < N; ++i) vector[i] = values[i];
  return vector;
}

}  // namespace rc
