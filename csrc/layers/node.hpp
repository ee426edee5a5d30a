// The values between two stages for one batch, and the cost's gradient with respect to them.
#pragma once

#include "kernels/activation_epilogues.hpp"
#include "kernels/sparse.hpp"
#include "parallel/partition.hpp"

namespace fusemlp {

// The values of a node while the batch is still sparse. A row's entries start at places[row] in the
// three buffers.
template <class T>
struct SparseBatch {
  std::vector<SparseRow<T>> rows;
  std::vector<Index> places;
  // Earlier stages have added this many entries to each row of the input.
  Index added = 0;
  Buffer<std::int32_t> columns;
  Buffer<T> values;
  Buffer<T> gradients;

  // Starts a row with the columns that it has in the node before. Returns where to write its
  // values.
  T* start_row(const SparseBatch& before, Index row) {
    places[row] = before.places[row] + row * (added - before.added);
    rows[row] = {before.rows[row].columns, values.data + places[row], before.rows[row].count};
    return values.data + places[row];
  }

  [[nodiscard]] T* gradients_of(Index row) const { return gradients.data + places[row]; }
};

// The output of one stage, which is the input of the next.
template <class T>
struct Node {
  // It shares its values, and its gradient, with those other nodes that are not null.
  Node(Index rows, Index width, bool has_gradient, bool is_sparse, const Node* values_of = nullptr,
       const Node* gradient_of = nullptr)
      : width(width),
        has_gradient(has_gradient),
        is_sparse(is_sparse),
        value(values_of ? Buffer<T>::borrowing(values_of->value)
                        : Buffer<T>(is_sparse ? 0 : rows, width)),
        gradient(gradient_of ? Buffer<T>::borrowing(gradient_of->gradient)
                             : Buffer<T>(has_gradient && !is_sparse ? rows : 0, width)),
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
  // No earlier stage needs the gradient by the columns before this one.
  Index first_with_gradient = 0;
  bool has_gradient;
  // If this is set, `sparse` takes the place of `value` and `gradient`.
  bool is_sparse;
  Buffer<T> value;
  Buffer<T> gradient;
  SparseBatch<T> sparse;
  // These hold the input in place of `value` under Partition::gathers_halves.
  std::array<Buffer<T>, 2> halves;
  // Takes the gradient back through the activation that made these values, if there was one.
  BackwardTarget<T> activation;
};

}  // namespace fusemlp
