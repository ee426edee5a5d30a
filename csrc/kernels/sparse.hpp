// Products whose left operand is a batch of compressed sparse rows.
//
// Each adds its terms in the order of the dense kernel that it stands in for, so a sparse matrix
// and its dense copy give the same bits.
#pragma once

#include <span>
#include <vector>

#include "base/source.hpp"
#include "kernels/product.hpp"

namespace fusemlp {

// A view of one row of a matrix in compressed sparse rows.
template <class T>
struct SparseRow {
  const std::int32_t* columns = nullptr;  // ascending
  const T* values = nullptr;
  Index count = 0;

  static SparseRow of(const Source& source, Index row) {
    const Index first = source.starts[row];
    return {source.indices + first, static_cast<const T*>(source.data) + first,
            source.starts[row + 1] - first};
  }

  // Returns the first entry whose column is at least `column`.
  [[nodiscard]] Index first_from(Index column) const {
    return std::lower_bound(columns, columns + count, column) - columns;
  }

  // Writes out the wanted columns, zeros and all.
  void scatter(Range wanted, T* to) const {
    std::fill_n(to, wanted.size(), T{0});
    for (Index entry = first_from(wanted.begin); entry < count && columns[entry] < wanted.end;
         ++entry) {
      to[columns[entry] - wanted.begin] = values[entry];
    }
  }
};

// One thread's working memory for the sparse products of a backward pass.
template <class T>
struct SparseScratch {
  // The backward pass copies the weights of this many entries of a row at a time.
  static constexpr Index kPicked = 64;

  // A block of the gradient takes half of machine::kL2Share.
  SparseScratch(Index rows, Index units, bool transposed)
      : inputs(ceil_div(machine::kL2Share / 2 / kBytes<T> /
                                (transposed ? units : padded_stride<T>(units)) +
                            1,
                        kLineItems<T>) *
               kLineItems<T>),
        sums(transposed ? units : inputs, transposed ? inputs : units),
        zeros(units),
        picked(kPicked, units),
        touched(inputs),
        next_entry(rows) {}

  Index inputs;
  // The sums are all zero between calls.
  Buffer<T> sums;
  Buffer<T> zeros;
  Buffer<T> picked;
  std::vector<char> touched;
  std::vector<Index> next_entry;
};

// Computes some rows and columns of X W, summed over the given inputs. It adds terms in the order
// of multiply(), or of multiply_by_dots() for a transposed W.
template <class T>
void multiply_sparse(std::span<const SparseRow<T>> x, const Operand<T>& w, Range rows, Range inputs,
                     Range columns, const Epilogue<T>& epilogue);

// Computes X^T D, or its transpose, for the given inputs (columns of X), a block of inputs at a
// time.
template <class T>
void multiply_sparse_transposed(std::span<const SparseRow<T>> x, Matrix<T> d, Index units,
                                Range inputs, bool transposed, const Epilogue<T>& epilogue,
                                SparseScratch<T>& scratch);

}  // namespace fusemlp
