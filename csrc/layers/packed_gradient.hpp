// Where a stage writes the gradient of a few rows alone, as one row of a Jacobian.
#pragma once

#include "base/tensor.hpp"

namespace fusemlp {

// The tensors that learn lie one after another, without padding, and a weight matrix has a row for
// each input. Stages write in order, so one may write up to a vector past the end of its tensor.
template <class T>
struct PackedGradient {
  T* data;
  // Each tensor, by its number, starts here.
  const Index* places;

  [[nodiscard]] Matrix<T> of(const Tensor& tensor) const {
    return {data + places[tensor.number], tensor.units()};
  }

  // Sets a tensor to zero, and returns it.
  [[nodiscard]] Matrix<T> cleared(const Tensor& tensor) const {
    std::fill_n(of(tensor).data, tensor.rows * tensor.columns, T{0});
    return of(tensor);
  }
};

}  // namespace fusemlp
