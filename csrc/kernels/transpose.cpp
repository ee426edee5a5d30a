// Transposes a matrix in registers, in square blocks that are one vector wide.
#include "kernels/product.hpp"
#include "kernels/squares.hpp"

namespace fusemlp {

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
      Square<T> square;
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
