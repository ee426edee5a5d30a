// The products of quasi-Newton methods, for Python. Every array is of float64.
#pragma once

#include "bindings/arrays.hpp"
#include "bindings/gil.hpp"
#include "optim/curvature.hpp"

namespace fusemlp {

// Multiplies a vector by BFGS's inverse Hessian, after making a change to it. `change` holds its
// serial number, its scale and its two vectors. The matrix is followed by the number of its last
// change, so each is made only once, however often this is called.
inline py::array multiply_inverse(const Model& model, py::handle matrix, py::handle change,
                                  const py::array& vector) {
  const Index size = vector.size();
  auto* items = items_of<double>(matrix, size * size + 1);
  const auto* parts = items_of<const double>(change, 2 * size + 2);
  const auto* given = items_of<const double>(vector, size);
  require(items != nullptr && parts != nullptr, "An estimate needs its matrix and its change.");
  py::array_t<double> result(size);
  double* to = result.mutable_data();
  const RankTwoChange pending{parts[1], parts + 2, parts + 2 + size};
  const bool is_new = std::exchange(items[size * size], parts[0]) != parts[0];
  const NoGil no_gil(size * size);
  change_and_multiply(items, size, is_new ? &pending : nullptr, given, to, model.threads);
  return result;
}

// Multiplies a vector in place by L-BFGS's estimate. Each pair is an array of two rows.
inline void multiply_pairs(const py::tuple& given, const py::array& vector) {
  const Index size = vector.size();
  std::vector<CurvaturePair> pairs;
  for (const py::handle pair : given) {
    const auto* items = items_of<const double>(pair, 2 * size);
    require(items != nullptr, "A pair is missing.");
    pairs.push_back({items, items + size});
  }
  auto* items = items_of<double>(vector, size);
  const NoGil no_gil(size * std::ssize(pairs));
  multiply_by_pairs(pairs, size, items);
}

}  // namespace fusemlp
