// Sums over arrays, each in an order that does not depend on how threads share the work.
#pragma once

#include "base/sums.hpp"
#include "kernels/product.hpp"
#include "kernels/vector.hpp"

namespace fusemlp {

// Sums each of the given columns, and passes the sums to the epilogue as row 0.
template <class T>
void sum_columns(Matrix<T> matrix, Index rows, Range all_columns, const Epilogue<T>& epilogue) {
  alignas(kCacheLine) std::array<T, kRowVectors * kLanes<T>> sums;
  for (Index first = all_columns.begin; first < all_columns.end; first += std::ssize(sums)) {
    const Range columns = all_columns.block(first, std::ssize(sums));
    for (Index column = 0; column < columns.size(); column += kLanes<T>) {
      const auto term = [&](Index row) { return load(matrix.at(row, first + column)); };
      store(sums.data() + column, sum_terms<Vec<T>>(rows, term));
    }
    epilogue({{sums.data(), 0}, {0, 1}, columns});
  }
}

// Sums the squares of items that fill whole vectors. If that overflows T, it sums again in double.
template <class T>
double sum_of_squares(const T* items, Index count) {
  const T sum = reduce_add(sum_terms<Vec<T>>(count / kLanes<T>, [&](Index i) {
    const Vec<T> item = load(items + i * kLanes<T>);
    return item * item;
  }));
  if (std::isfinite(sum)) return sum;
  return sum_terms<double>(count, [&](Index i) { return double{items[i]} * items[i]; });
}

// The Euclidean norm of items `step` apart. It is slow, but no square overflows.
template <class T>
double careful_norm(const T* items, Index count, Index step) {
  double norm = 0;
  for (Index i = 0; i < count; ++i) norm = std::hypot(norm, double{items[i * step]});
  return norm;
}

}  // namespace fusemlp
