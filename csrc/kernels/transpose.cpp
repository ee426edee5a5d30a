// Transposes a matrix in registers, in square blocks that are one vector wide.
#include "kernels/product.hpp"
#include "kernels/vector.hpp"

namespace fusemlp {
namespace {

// Lane numbers for one half of a swap of the off-diagonal Size x Size blocks of two vectors.
// The bottom vector is the first operand: xsimd 14.1 mistakes the mirrored pattern for a zip.
template <std::size_t Size, bool Upper>
struct BlockSwap {
  static constexpr std::size_t get(std::size_t lane, std::size_t lanes) {
    return ((lane & Size) != 0 ? lane - Size : lanes + lane) + (Upper ? Size : 0);
  }
};

template <class T, std::size_t Size = kLanes<T> / 2>
[[gnu::always_inline]] inline void transpose_square(std::array<Vec<T>, kLanes<T>>& square) {
  using Lane = xsimd::as_unsigned_integer_t<T>;
#pragma GCC unroll 16
  for (std::size_t row = 0; row < square.size(); ++row) {
    if ((row & Size) != 0) continue;
    const Vec<T> top = square[row];
    const Vec<T> bottom = square[row + Size];
    square[row] =
        shuffle(bottom, top, xsimd::make_batch_constant<Lane, BlockSwap<Size, false>, Arch>());
    square[row + Size] =
        shuffle(bottom, top, xsimd::make_batch_constant<Lane, BlockSwap<Size, true>, Arch>());
  }
  if constexpr (Size > 1) transpose_square<T, Size / 2>(square);
}

}  // namespace

template <class T>
void transpose(Matrix<T> from, Index rows, Index columns, Matrix<T> to) {
  // A block takes a shuffle for each vector at each halving, which does not pay for a row or two.
  if (rows > 0 && std::min(rows, columns) <= kLanes<T> / 8) {
    for (Index column = 0; column < columns; ++column) {
      store(to.at(column, (vectors_for<T>(rows) - 1) * kLanes<T>), Vec<T>(0));
      for (Index row = 0; row < rows; ++row) *to.at(column, row) = *from.at(row, column);
    }
    return;
  }
  for (Index row = 0; row < rows; row += kLanes<T>) {
    for (Index column = 0; column < columns; column += kLanes<T>) {
      std::array<Vec<T>, kLanes<T>> square;
#pragma GCC unroll 16
      for (Index lane = 0; lane < kLanes<T>; ++lane) {
        square[lane] = row + lane < rows ? load(from.at(row + lane, column)) : Vec<T>(0);
      }
      transpose_square<T>(square);
#pragma GCC unroll 16
      for (Index lane = 0; lane < kLanes<T>; ++lane) {
        if (column + lane < columns) store(to.at(column + lane, row), square[lane]);
      }
    }
  }
}

template void transpose(Matrix<float>, Index, Index, Matrix<float>);
template void transpose(Matrix<double>, Index, Index, Matrix<double>);

}  // namespace fusemlp
