// Finds the entries of a matrix that are not zero. A NaN counts as not zero.
#pragma once

#include "kernels/product.hpp"
#include "kernels/vector.hpp"

namespace fusemlp {

// Estimates the share of nonzeros from a few evenly spaced rows.
template <class T>
float sampled_density(Matrix<T> matrix, Range rows, Range columns) {
  const Index samples = std::min<Index>(rows.size(), 4);
  Vec<T> count(0);
  for (Index sample = 0; sample < samples; ++sample) {
    const T* row = matrix.at(rows.begin + rows.size() * sample / samples);
    for (Index column = columns.begin; column < columns.end; column += kLanes<T>) {
      count += select(load(row + column) != 0, Vec<T>(1), Vec<T>(0));
    }
  }
  return static_cast<float>(reduce_add(count)) / static_cast<float>(samples * columns.size());
}

// Sets masks[slice][row] to the nonzeros in that slice of 64 columns of that row.
template <class T>
void mask_rows(Matrix<T> matrix, Range rows, Index columns, Matrix<Mask> masks) {
  for (Index row = 0; row < rows.size(); ++row) {
    for (Index first = 0; first < columns; first += kMaskDepth) {
      const T* items = matrix.at(rows.begin + row, first);
      Mask mask = 0;
#pragma GCC unroll 32
      for (Index bit = 0; bit < kMaskDepth; bit += kLanes<T>) {
        if (first + bit >= columns) break;
        mask |= static_cast<Mask>((load(items + bit) != 0).mask()) << bit;
      }
      *masks.at(first / kMaskDepth, row) = mask;
    }
  }
}

// Sets masks[slice][column] to the nonzeros in that slice of 64 rows of that column. A lane
// collects the bits of its column, as many rows at a time as it has bits. It writes whole vectors
// of masks.
template <class T>
void mask_columns(Matrix<T> matrix, Index rows, Range columns, Matrix<Mask> masks) {
  using Lane = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
  constexpr Index kLaneBits = sizeof(Lane) * 8;
  for (Index first = 0; first < rows; first += kLaneBits) {
    const Index last = std::min(first + kLaneBits, rows);
    const Index shift = first % kMaskDepth;
    for (Index column = 0; column < columns.size(); column += kLanes<T>) {
      Vec<Lane> bits(0);
      Vec<Lane> bit(1);
      for (Index row = first; row < last; ++row, bit += bit) {
        __builtin_prefetch(matrix.at(row, columns.begin + column + 2 * kLineItems<T>));
        const auto nonzero = load(matrix.at(row, columns.begin + column)) != 0;
        bits = select(xsimd::batch_bool_cast<Lane>(nonzero), bits | bit, bits);
      }
      std::array<Lane, kLanes<T>> lanes;
      store(lanes.data(), bits);
      Mask* out = masks.at(first / kMaskDepth, column);
      for (Index lane = 0; lane < kLanes<T>; ++lane) {
        out[lane] = (shift == 0 ? 0 : out[lane]) | static_cast<Mask>(lanes[lane]) << shift;
      }
    }
  }
}

}  // namespace fusemlp
