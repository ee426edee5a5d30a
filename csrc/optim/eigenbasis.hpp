// Tracks the eigenvectors of a symmetric matrix that changes slowly.
#pragma once

#include <numeric>

#include "kernels/activation_epilogues.hpp"
#include "kernels/vector.hpp"

namespace fusemlp {

// Writes the given rows of the product a b, which is `width` wide, to `to`.
template <class T>
void multiply_into(Matrix<T> to, Operand<T> a, Operand<T> b, Range rows, Index depth, Index width,
                   Scratch<T>& scratch) {
  const BackwardTarget<T> target{to};
  multiply<T>({a, b, rows, {0, width}, depth}, target.epilogue(), scratch);
}

template <class T>
[[gnu::always_inline]] inline T dot_of(const T* left, const T* right, Index count) {
  Vec<T> sum(0);
  for (Index i = 0; i < count; i += kLanes<T>) sum = fma(load(left + i), load(right + i), sum);
  return reduce_add(sum);
}

// Modified Gram-Schmidt on the rows of a square matrix. Returns false if one of them vanishes.
template <class T>
bool orthonormalise(Matrix<T> rows, Index size) {
  for (Index k = 0; k < size; ++k) {
    T* pivot = rows.at(k);
    const T inverse = 1 / std::sqrt(dot_of(pivot, pivot, size));
    if (!std::isfinite(inverse)) return false;
    for (Index i = 0; i < size; i += kLanes<T>) store(pivot + i, load(pivot + i) * inverse);
    for (Index j = k + 1; j < size; ++j) {
      T* row = rows.at(j);
      const Vec<T> share(dot_of(row, pivot, size));
      for (Index i = 0; i < size; i += kLanes<T>) {
        store(row + i, fnma(share, load(pivot + i), load(row + i)));
      }
    }
  }
  return true;
}

// One step of orthogonal iteration, for a basis with a vector in each row.
template <class T>
class BasisStep {
 public:
  explicit BasisStep(Index size) : size_(size), images_(size, size), values_(size), order_(size) {}

  // Sets `next`, with the largest eigenvalue first. Returns false if the matrix is zero or not
  // finite.
  bool operator()(Matrix<T> matrix, Matrix<T> basis, Matrix<T> next, Scratch<T>& scratch) {
    multiply_into<T>(images_, {basis}, {matrix}, {0, size_}, size_, size_, scratch);
    for (Index k = 0; k < size_; ++k) values_[k] = dot_of(images_.at(k), basis.at(k), size_);
    const T inverse = 1 / std::accumulate(values_.begin(), values_.end(), T{0});
    if (!std::isfinite(inverse) || !(inverse > 0)) return false;
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::sort(order_, [&](Index a, Index b) {
      return values_[a] > values_[b] || (values_[a] == values_[b] && a < b);
    });
    for_each_vector<T>({0, size_}, size_, [&](Index row, Index column) {
      const Index from = order_[row];
      store(next.at(row, column), fma(load(images_.at(from, column)), Vec<T>(inverse),
                                      load(basis.at(from, column)) * kShift));
    });
    // Rows of very different lengths cancel, which leaves one pass far from orthogonal.
    return orthonormalise(next, size_) && orthonormalise(next, size_);
  }

 private:
  // This share of the trace is added to each eigenvalue. A direction whose eigenvalue is zero then
  // stays where it is, and is not replaced by rounding errors.
  static constexpr T kShift = 1e-6F;

  Index size_;
  Buffer<T> images_;
  std::vector<T> values_;
  std::vector<Index> order_;
};

}  // namespace fusemlp
