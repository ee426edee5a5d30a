// Linear outputs as a cost sees them: a sequence of vectors.
//
// With Across, each lane is another row and vector j is output j, which keeps all lanes busy when
// outputs are few. Otherwise the vectors run along one row. A cost is written once for both.
#pragma once

#include <limits>
#include <span>

#include "base/matrix.hpp"
#include "kernels/exponentials.hpp"

namespace fusemlp {

// These number the rows of `by_target`, which holds what differs among targets that were scaled
// differently: a setting in the target's units, such as the least scale, and factors on its cost
// and on its gradient.
constexpr Index kLength = 0, kCostFactor = 1, kSlopeFactor = 2, kTargetRows = 3;

// The linear outputs, targets and results of one row or, with Across, of one row in each lane.
template <class T, bool Across>
struct Outputs {
  using V = Vec<T>;

  const T* values;
  const T* targets;
  T* results;  // the gradient, or the probabilities
  Index width;
  Index target_width;
  std::span<const T> settings;
  Matrix<T> by_target;
  // The gradient is multiplied by this.
  V weight;

  [[nodiscard]] Index size() const { return Across ? width : vectors_for<T>(width); }
  [[nodiscard]] V output(Index j) const { return load(values + j * kLanes<T>); }
  [[nodiscard]] V target(Index j) const { return load(targets + j * kLanes<T>); }
  [[nodiscard]] V result(Index j) const { return load(results + j * kLanes<T>); }
  [[nodiscard]] V of_target(Index row, Index j) const {
    return Across ? V(*by_target.at(row, j)) : load(by_target.at(row, j * kLanes<T>));
  }
  [[nodiscard]] V label() const { return Across ? target(0) : V(targets[0]); }

  // The number of the output in each lane of vector j.
  [[nodiscard]] V position(Index j) const {
    return Across ? V(static_cast<T>(j)) : lane_numbers<T>() + static_cast<T>(j * kLanes<T>);
  }

  // `value`, with `fill` in the lanes of vector j that lie past the last output.
  [[nodiscard]] V inside(Index j, V value, T fill = 0) const {
    return Across ? value : first_lanes(value, width - j * kLanes<T>, fill);
  }

  void set_result(Index j, V value) const { store(results + j * kLanes<T>, inside(j, value)); }

  // A row of weight zero has no gradient, even where its cost overflows.
  void set_gradient(Index j, V slope) const {
    set_result(j, select(weight == 0, V(0), slope * weight));
  }

  // The sum of term(j) over a row's outputs.
  template <class Term>
  [[nodiscard]] V sum(const Term& term) const {
    V total(0);
    for (Index j = 0; j < size(); ++j) total += inside(j, term(j));
    return Across ? total : V(reduce_add(total));
  }

  [[nodiscard]] V largest_output() const {
    constexpr T kLowest = std::numeric_limits<T>::lowest();
    V top(kLowest);
    for (Index j = 0; j < size(); ++j) top = max(top, inside(j, output(j), kLowest));
    return Across ? top : V(reduce_max(top));
  }

  // Sets the results to exp(output - top), and returns their sum.
  [[nodiscard]] V exponentiate(V top) const {
    return sum([&](Index j) {
      const V power = bounded_exp(inside(j, output(j) - top));
      set_result(j, power);
      return power;
    });
  }

  void softmax() const {
    const V inverse = 1 / exponentiate(largest_output());
    for (Index j = 0; j < size(); ++j) set_result(j, result(j) * inverse);
  }
};

}  // namespace fusemlp
