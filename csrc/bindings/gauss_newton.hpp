// The Jacobians and Gram matrices of Gauss-Newton methods, for Python.
#pragma once

#include "bindings/gil.hpp"
#include "bindings/specs.hpp"
#include "engine/row_gradients.hpp"
#include "optim/gram.hpp"

namespace fusemlp {

// Views the first columns of a wider array. Its rows must have room for `columns` in whole lines.
inline Matrix<void> padded_view(const py::array& array, const py::dtype& dtype, Index columns) {
  const Index item = dtype.itemsize();
  require(array.ndim() == 2 && array.dtype().is(dtype) && array.strides(1) == item &&
              array.strides(0) >= ceil_div(columns * item, kCacheLine) * kCacheLine,
          "The engine was given a matrix without padding.");
  return {py::array(array).mutable_data(), array.strides(0) / item};
}

// Fills the first columns of `result`, and may write to the cache line after them.
inline bool run_row_gradients(RowGradients& self, py::handle given_inputs, py::handle gradients,
                              Index points, const py::array& result) {
  const ModelSpec& model = self.model.spec;
  const auto scaling = self.model.scaling;
  const Source inputs = scaling->applied_to(source_of(model, given_inputs, model.inputs));
  const Source by_outputs = source_of(model, gradients, self.outputs);
  const Matrix<void> to =
      padded_view(result, dtype_of(model), self.parameters + kCacheLine / model.item_bytes());
  require(points > 0 && inputs.rows == result.shape(0) * points && by_outputs.rows == inputs.rows,
          "The gradients do not fit the inputs.");
  const NoGil no_gil(inputs.rows * model.size);
  return self.run(inputs, by_outputs, points, to);
}

// Adds left^T right to the result or, with `of_rows`, left right^T. All are of float64, and
// optim/gram.hpp explains the rest.
inline void add_gram(const Model& model, const py::array& left, const py::array& right,
                     bool of_rows, py::handle scales, const py::array& result) {
  const auto view = [](const py::array& array) {
    const Matrix<void> matrix = padded_view(array, py::dtype::of<double>(), array.shape(1));
    return Matrix<double>{static_cast<double*>(matrix.data), matrix.stride};
  };
  const int along = of_rows ? 1 : 0;
  const Vectors first{{view(left), of_rows}, left.shape(1 - along)};
  const Vectors second{{view(right), of_rows}, right.shape(1 - along)};
  const Matrix<double> to = view(result);
  const Index depth = left.shape(along);
  require(right.shape(along) == depth && result.shape(0) == first.count &&
              result.shape(1) == second.count,
          "The matrices do not fit each other.");
  const auto* factors = items_of<const double>(scales, depth);
  const NoGil no_gil(first.count * second.count * depth);
  add_inner_products(first, second, depth, factors, to, model.threads);
}

// Returns each row's cost, as a column, and its gradient by the linear outputs. All are of float64.
inline py::tuple evaluate_cost(py::handle cost, const py::array& outputs,
                               const py::array& targets) {
  const CostSpec spec = cost_from(cost);
  const Index rows = outputs.shape(0);
  const Index width = outputs.shape(1);
  const auto copy_of = [rows](const py::array& array, Index columns) {
    const auto* items = items_of<const double>(array, rows * columns);
    Buffer<double> copy(rows, columns);
    for (Index row = 0; row < rows; ++row)
      std::copy_n(items + row * columns, columns, copy.at(row));
    return copy;
  };
  const Buffer<double> gradient(rows, width);
  const std::vector<double> weights(rows, 1);
  py::array_t<double> costs({rows, Index{1}});
  Head<double>(spec, width, rows)
      .cost({copy_of(outputs, width), copy_of(targets, spec.target_width), gradient, weights.data(),
             costs.mutable_data(), 1},
            {0, rows});
  const py::array::StridesContainer strides{gradient.stride * kBytes<double>, kBytes<double>};
  return py::make_tuple(costs, py::array_t<double>({rows, width}, strides, gradient.data));
}

inline void define_gauss_newton(py::module_& module) {
  py::class_<RowGradients>(module, "RowGradients", py::module_local())
      .def(py::init([](Model& model, py::handle derivatives, py::handle frozen) {
             return RowGradients::make(model, derivatives_from(derivatives),
                                       list_of<Index>(frozen));
           }),
           py::keep_alive<1, 2>())
      .def("run", &run_row_gradients);
  module.def("evaluate_cost", &evaluate_cost);
  module.def("add_gram", &add_gram);
}

}  // namespace fusemlp
