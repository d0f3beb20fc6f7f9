// The dense form of a Sylvester layer, which sylvester_fold.cu writes and sylvester.cu reads.
//
// With w_i = Q (row i of R2) and u_i = Q (column i of R1), the layer is
//   z + sum_i u_i tanh(w_i . z + b_i),
// and w_i . u_j is upper triangular. Everything is padded with zeros from DIM to PADDED features.
#pragma once
#include "numbers.cuh"

using Matrix = ck::Compute<STORAGE>[PADDED][PADDED];
using Vector = ck::Compute<STORAGE>[PADDED];

struct alignas(16) Folded {
  Matrix w, u;                        // [unit][feature]
  Matrix w_transposed, u_transposed;  // [feature][unit]
  Matrix above, above_transposed;     // w_i . u_j for j > i, else 0. Only the inverse has them.
  Vector bias;
  Vector slope;                       // 1 + w_i . u_i, without cancellation
};

struct alignas(16) FoldedGradient {
  Matrix w, u;
  Vector bias, slope;
};
