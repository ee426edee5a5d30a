// Sums over arrays, each in an order that does not depend on how threads share the work.
#pragma once

#include "kernels/epilogue.hpp"

namespace fusemlp {

// The sum of term(i) for i in [0, count), in 4 chains to hide the latency of an addition.
template <class Value, class Term>
[[gnu::always_inline]] inline Value sum_terms(Index count, const Term& term) {
  std::array sums{Value(0), Value(0), Value(0), Value(0)};
  Index i = 0;
  for (; i + 4 <= count; i += 4) {
#pragma GCC unroll 4
    for (int chain = 0; chain < 4; ++chain) sums[chain] += term(i + chain);
  }
  for (; i < count; ++i) sums[0] += term(i);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Hands the sums down the given columns to the epilogue, as row 0.
template <class T>
void sum_columns(Matrix<T> matrix, Index rows, Range all_columns, const Deferred<T>& epilogue) {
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

// `count` is a whole number of vectors. Squares that overflow T are summed again in double.
template <class T>
double sum_of_squares(const T* items, Index count) {
  const T sum = reduce_add(sum_terms<Vec<T>>(count / kLanes<T>, [&](Index i) {
    const Vec<T> item = load(items + i * kLanes<T>);
    return item * item;
  }));
  if (std::isfinite(sum)) return sum;
  return sum_terms<double>(count, [&](Index i) { return double{items[i]} * items[i]; });
}

// x - x is zero unless x is NaN or infinite. `count` is a whole number of vectors.
template <class T>
bool all_finite(const T* items, Index count) {
  return all(sum_terms<Vec<T>>(count / kLanes<T>, [&](Index i) {
               return load(items + i * kLanes<T>) - load(items + i * kLanes<T>);
             }) == 0);
}

}  // namespace fusemlp
