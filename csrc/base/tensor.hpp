// Where a parameter lies in a model's flat array, and how training treats it.
#pragma once

#include "base/matrix.hpp"

namespace fusemlp {

// Rows, columns and stride are as stored. A transposed weight matrix has a row for each unit.
struct Tensor {
  Index offset = 0;
  Index rows = 0;
  Index columns = 0;
  Index stride = 0;
  bool transposed = false;
  bool is_weight = false;  // penalties, decay and the max-norm bound apply to it
  double rate_factor = 1;
  bool is_frozen = false;  // it gets no gradient, and nothing changes it
  Index number = 0;        // among all of the model's tensors

  template <class T>
  [[nodiscard]] Matrix<T> in(T* flat) const {
    return {flat + offset, stride};
  }
};

}  // namespace fusemlp
