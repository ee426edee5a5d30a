// Where a parameter lies in a model's flat array, and how training treats it.
#pragma once

#include "base/matrix.hpp"

namespace fusemlp {

// Only a layer that is this narrow is transposed, if it goes by rows.
constexpr Index kMostTransposedUnits = 16;

// Rows, columns and stride are as stored. A transposed weight matrix has a row for each unit.
struct Tensor {
  Index offset = 0;
  Index rows = 0;
  Index columns = 0;
  Index stride = 0;
  bool transposed = false;
  bool is_weight = false;  // penalties, decay and the max-norm bound apply to it
  double rate_factor = 1;
  bool is_frozen = false;     // it gets no gradient, and nothing changes it
  Index number = 0;           // among all of the model's tensors
  bool updates_sparsely = false;  // a step updates only the inputs, or codes, that its batch touches

  [[nodiscard]] Index inputs() const { return transposed ? columns : rows; }
  [[nodiscard]] Index units() const { return transposed ? rows : columns; }
  // Where the weights that leave an input start in the flat array, and how far apart they are.
  [[nodiscard]] Index place_of(Index input) const {
    return offset + input * (transposed ? 1 : stride);
  }
  [[nodiscard]] Index unit_step() const { return transposed ? stride : 1; }

  template <class T>
  [[nodiscard]] Matrix<T> in(T* flat) const {
    return {flat + offset, stride};
  }
};

}  // namespace fusemlp
