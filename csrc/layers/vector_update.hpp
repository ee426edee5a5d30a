// The update of a parameter that has one number for each unit.
#pragma once

#include "kernels/reductions.hpp"
#include "layers/stage.hpp"

namespace fusemlp {

template <class T>
Range own_columns(const Tensor& tensor, Rank rank) {
  return tensor.is_frozen ? Range{} : rank.part_of({0, tensor.columns}, kLineItems<T>);
}

// Gives the updater this thread's columns of the gradient, which is the sum of the rows of `terms`.
template <class T>
void update_vector(const Tensor& tensor, Matrix<T> terms, Index rows, const Updater<T>& updater,
                   Rank rank) {
  const Range columns = own_columns<T>(tensor, rank);
  if (!columns.empty()) sum_columns(terms, rows, columns, updater.for_tensor(tensor).epilogue());
}

// Sums some rows of `terms` into the tensor's place in a packed gradient.
template <class T>
void pack_vector(const Tensor& tensor, Matrix<T> terms, Range rows, const PackedGradient<T>& to) {
  for (Index column = 0; column < tensor.columns; column += kLanes<T>) {
    const auto term = [&](Index i) { return load(terms.at(rows.begin + i, column)); };
    store(to.of(tensor).at(0, column), sum_terms<Vec<T>>(rows.size(), term));
  }
}

}  // namespace fusemlp
