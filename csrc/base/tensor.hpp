// Where a parameter lies in a model's flat array, and how training treats it.
#pragma once

#include "base/matrix.hpp"

namespace fusemlp {

// A transposed weight matrix can update sparsely only if it has at most this many units.
constexpr Index kMostTransposedUnits = 16;

// One matrix or vector of parameters. Its rows, columns and stride are as stored: a weight matrix
// has a row for each input or, if it is transposed, for each unit.
struct Tensor {
  Index offset = 0;
  Index rows = 0;
  Index columns = 0;
  Index stride = 0;
  bool transposed = false;
  // Penalties, weight decay and the max-norm bound apply only to weights.
  bool is_weight = false;
  double rate_factor = 1;
  // A trainer's own factor on the rate, which is part of `rate_factor`, also scales weight decay.
  double decay_factor = 1;
  // A statistic follows the data. Its stage gives a change in place of a gradient, which no
  // optimizer or clipping alters.
  bool is_statistic = false;
  // A frozen tensor gets no gradient, and nothing changes it.
  bool is_frozen = false;
  // This is the tensor's position among all those of the model.
  Index number = 0;
  // If this is set, a step updates only the weights of the inputs that its batch touches.
  bool updates_sparsely = false;

  [[nodiscard]] Index inputs() const { return transposed ? columns : rows; }
  [[nodiscard]] Index units() const { return transposed ? rows : columns; }
  // An input's weights start at place_of(input) in the flat array, and lie unit_step() apart.
  [[nodiscard]] Index place_of(Index input) const {
    return offset + input * (transposed ? 1 : stride);
  }
  [[nodiscard]] Index unit_step() const { return transposed ? stride : 1; }

  // Returns this tensor's part of an array that is laid out like the parameters.
  template <class T>
  [[nodiscard]] Matrix<T> in(T* flat) const {
    return {flat + offset, stride};
  }
};

}  // namespace fusemlp
