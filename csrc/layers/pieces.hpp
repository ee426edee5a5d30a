// Vectors that start at any column of a row, for stages whose rows hold pieces side by side.
//
// Loads and stores stop at the end of the row, since the next row may be another thread's.
#pragma once

#include "kernels/vector.hpp"

namespace fusemlp {

template <class T>
[[gnu::always_inline]] inline Vec<T> load_piece(Matrix<T> matrix, Index row, Index column) {
  const Index remaining = matrix.stride - column;
  if (remaining >= kLanes<T>) return load(matrix.at(row, column));
  std::array<T, kLanes<T>> lanes{};
  std::copy_n(matrix.at(row, column), remaining, lanes.begin());
  return load(lanes.data());
}

// A piece's last vector spills into the next piece, which must be written after it.
template <class T>
[[gnu::always_inline]] inline void store_piece(Matrix<T> matrix, Index row, Index column,
                                               Vec<T> value) {
  const Index remaining = matrix.stride - column;
  if (remaining >= kLanes<T>) return store(matrix.at(row, column), value);
  std::array<T, kLanes<T>> lanes;
  store(lanes.data(), value);
  std::copy_n(lanes.begin(), remaining, matrix.at(row, column));
}

}  // namespace fusemlp
