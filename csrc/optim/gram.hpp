// The Gram matrices of a Gauss-Newton step. Every sum has an order that does not depend on the
// threads.
#pragma once

#include "kernels/product.hpp"
#include "parallel/team.hpp"

namespace fusemlp {

// `count` vectors. They are the columns of a matrix or, if that is transposed, its rows. The stored
// rows must be readable up to a whole number of cache lines.
struct Vectors {
  Operand<double> matrix;
  Index count;
};

// Adds the inner product of left[i] and right[j], which have `depth` items, to result(i, j). Item k
// of each is first multiplied by scales[k], unless that is null. If left and right are the same,
// only the upper triangle is complete. The result's rows are written up to a whole cache line.
void add_inner_products(const Vectors& left, const Vectors& right, Index depth,
                        const double* scales, Matrix<double> result, const Threads& threads);

}  // namespace fusemlp
