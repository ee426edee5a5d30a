// C = A B^T as dot products of rows, vectorised along the depth.
#include "kernels/product.hpp"
#include "kernels/vector.hpp"

namespace fusemlp {
namespace {

template <int Rows, int Columns, class T>
void dot_tile(Matrix<T> a, Matrix<T> b, Index depth, Matrix<T> c) {
  std::array<Vec<T>, static_cast<std::size_t>(Rows) * Columns> sums;
  sums.fill(Vec<T>(0));
  for (Index k = 0; k < depth; k += kLanes<T>) {
#pragma GCC unroll 16
    for (int i = 0; i < Rows * Columns; ++i) {
      sums[i] = fma(load(a.at(i / Columns, k)), load(b.at(i % Columns, k)), sums[i]);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < Rows * Columns; ++i) *c.at(i / Columns, i % Columns) = reduce_add(sums[i]);
}

}  // namespace

template <class T>
void multiply_by_dots(Matrix<T> a, Matrix<T> b, Range all_rows, Range all_columns, Index depth,
                      const Epilogue<T>& epilogue) {
  // The sums of one block take 2 to 4 KB of L1.
  constexpr Index kRows = 16;
  constexpr Index kColumns = 32;
  alignas(kCacheLine) std::array<T, kRows * kColumns> buffer;
  const Matrix<T> sums{buffer.data(), kColumns};
  for (Index first_row = all_rows.begin; first_row < all_rows.end; first_row += kRows) {
    const Range rows = all_rows.block(first_row, kRows);
    for (Index first = all_columns.begin; first < all_columns.end; first += kColumns) {
      const Range columns = all_columns.block(first, kColumns);
      const Index last_vector = (vectors_for<T>(columns.size()) - 1) * kLanes<T>;
      for (Index row = 0; row < rows.size(); ++row) store(sums.at(row, last_vector), Vec<T>(0));
      for (Index column = 0; column < columns.size(); column += kDotColumns) {
        with_constant<kDotColumns>(columns.size() - column, [&](auto width) {
          for (Index row = 0; row < rows.size(); row += kDotRows) {
            with_constant<kDotRows>(rows.size() - row, [&](auto height) {
              dot_tile<height(), width()>(a.from(first_row + row, 0), b.from(first + column, 0),
                                          depth, sums.from(row, column));
            });
          }
        });
      }
      epilogue({sums, rows, columns});
    }
  }
}

template decltype(multiply_by_dots<float>) multiply_by_dots<float>;
template decltype(multiply_by_dots<double>) multiply_by_dots<double>;

}  // namespace fusemlp
