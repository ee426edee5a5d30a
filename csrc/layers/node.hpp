// The values between two stages for one batch, and the cost's gradient with respect to them.
#pragma once

#include "kernels/activation_epilogues.hpp"
#include "kernels/sparse.hpp"
#include "parallel/partition.hpp"

namespace fusemlp {

// A batch that is still sparse. A row's own entries start at its place in the three buffers.
template <class T>
struct SparseBatch {
  std::vector<SparseRow<T>> rows;
  std::vector<Index> places;
  Index added = 0;  // the entries that stages have added to each row of the input
  Buffer<std::int32_t> columns;
  Buffer<T> values;
  Buffer<T> gradients;

  // Starts a row with the columns of the batch before. Returns where to write its values.
  T* follow(const SparseBatch& before, Index row) {
    places[row] = before.places[row] + row * (added - before.added);
    rows[row] = {before.rows[row].columns, values.data + places[row], before.rows[row].count};
    return values.data + places[row];
  }

  [[nodiscard]] T* gradients_of(Index row) const { return gradients.data + places[row]; }
};

template <class T>
struct Node {
  Node(Index rows, Index width, bool has_gradient, bool is_sparse)
      : width(width),
        has_gradient(has_gradient),
        is_sparse(is_sparse),
        value(is_sparse ? 0 : rows, width),
        gradient(has_gradient && !is_sparse ? rows : 0, width),
        activation{gradient} {
    sparse.rows.resize(is_sparse ? rows : 0);
    sparse.places.resize(sparse.rows.size());
  }

  // The values that a slice reads, at their own column numbers.
  [[nodiscard]] Matrix<T> values_for(const Slice& slice) const {
    if (!slice.partition.gathers_halves) return value;
    return halves[slice.half].from(0, -slice.half_of<T>(width).begin);
  }

  Index width;
  Index first_with_gradient = 0;  // no earlier stage needs the gradient by the columns before it
  bool has_gradient;
  bool is_sparse;  // then `sparse` takes the place of `value` and `gradient`
  Buffer<T> value;
  Buffer<T> gradient;
  SparseBatch<T> sparse;
  std::array<Buffer<T>, 2> halves;  // see Partition::gathers_halves
  // Takes the gradient back through the activation that made these values, if there was one.
  BackwardTarget<T> activation;
};

}  // namespace fusemlp
