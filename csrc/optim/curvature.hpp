// The products of quasi-Newton methods with their estimate of the inverse Hessian. Every sum has an
// order that does not depend on the threads.
#pragma once

#include <span>

#include "parallel/team.hpp"

namespace fusemlp {

// The BFGS update of a matrix: matrix = scale * matrix + left right^T + right left^T.
struct RankTwoChange {
  double scale;
  const double* left;
  const double* right;
};

// Makes the change, if there is one, to a packed square matrix. In the same pass it sets `result`
// to the new matrix times the vector.
void change_and_multiply(double* matrix, Index size, const RankTwoChange* change,
                         const double* vector, double* result, const Threads& threads);

// A step, and the change of the gradient that came with it.
struct CurvaturePair {
  const double* step;
  const double* gradient_change;
};

// Multiplies the vector in place by L-BFGS's estimate from the pairs, of which the last is the
// newest (Nocedal, 1980).
void multiply_by_pairs(std::span<const CurvaturePair> pairs, Index size, double* vector);

}  // namespace fusemlp
