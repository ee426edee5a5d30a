// Decay that the rows of a sparse first layer are owed, since no step has touched them.
#pragma once

#include "base/tensor.hpp"

namespace fusemlp {

// The level is the product of the factors by which the steps so far have shrunk a weight. The
// weights that leave an input are stored as they were at the level of its stamp.
struct Shrinkage {
  double* stamps = nullptr;  // null if nothing can be owed
  double level = 1;

  // What the stored weights of an input must be multiplied by.
  template <class T>
  [[nodiscard]] T factor(Index input) const {
    return stamps == nullptr || stamps[input] == level ? 1 : static_cast<T>(level / stamps[input]);
  }

  // Makes the stored weights of these inputs true, for a level that starts again at 1.
  template <class T>
  void settle(const Tensor& tensor, T* parameters, Range inputs) const {
    for (Index input = inputs.begin; input < inputs.end; ++input) {
      const T owed = factor<T>(input);
      T* weights = parameters + tensor.place_of(input);
      for (Index unit = 0; unit < tensor.units(); ++unit)
        weights[unit * tensor.unit_step()] *= owed;
      stamps[input] = 1;
    }
  }
};

}  // namespace fusemlp
