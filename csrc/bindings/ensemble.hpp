// Predictions of an ensemble. Members' values come as one matrix, member after member.
#pragma once

#include "bindings/gil.hpp"
#include "bindings/specs.hpp"
#include "engine/ensemble.hpp"

namespace fusemlp {

// Takes a tuple of (evaluator, weight, columns), which the caller keeps alive.
inline std::unique_ptr<Ensemble> ensemble_from(const py::tuple& given) {
  std::vector<Ensemble::Member> members;
  for (const py::handle item : given) {
    const auto fields = item.cast<py::tuple>();
    members.push_back(
        {&fields[0].cast<Evaluator&>(), fields[1].cast<double>(), list_of<Index>(fields[2])});
  }
  return std::make_unique<Ensemble>(std::move(members));
}

// Runs source_for(model, index) through each member. Returns None if the input is not finite.
template <class SourceFor>
py::object evaluate_ensemble(const Ensemble& ensemble, bool averages, const SourceFor& source_for) {
  std::vector<Ensemble::Input> inputs;
  inputs.reserve(ensemble.members().size());
  for (const Ensemble::Member& member : ensemble.members()) {
    const Model& model = member.evaluator->model;
    inputs.push_back({source_for(model.spec, inputs.size()), model.scaling});
    require(inputs.back().rows.rows == inputs[0].rows.rows && inputs[0].rows.rows > 0,
            "An array changed its size while it was in use.");
  }
  const Index rows = inputs[0].rows.rows;
  py::array result = new_matrix(py::dtype::of<double>(),
                                averages ? rows : rows * std::ssize(inputs), ensemble.width());
  auto* items = static_cast<double*>(result.mutable_data());
  bool finite = false;
  {
    const NoGil no_gil(rows * ensemble.weight_bytes() / kBytes<float>);
    finite = ensemble.run(inputs, averages, items);
  }
  return finite ? py::object(std::move(result)) : py::none();
}

// Takes a list with each member's rows.
inline py::object run_ensemble(const Ensemble& ensemble, const py::list& inputs, bool averages) {
  return evaluate_ensemble(ensemble, averages, [&](const ModelSpec& model, std::size_t index) {
    return source_of(model, inputs[index], model.inputs);
  });
}

// The fast path of prediction. It returns None for any input that Python must check or convert.
inline py::object try_ensemble(const Ensemble& ensemble, py::handle given, Index most_rows,
                               bool averages) {
  const auto rows = dense_source(given, ensemble.members()[0].evaluator->model.spec.inputs);
  if (!rows || rows->rows == 0 || rows->rows > most_rows) return py::none();
  return evaluate_ensemble(ensemble, averages,
                           [&](const ModelSpec&, std::size_t) { return *rows; });
}

// Returns the weighted mean, as one row, of an array whose first axis is the members.
inline py::array ensemble_mean(const Ensemble& ensemble, const py::array& values) {
  const Index count = values.size() / std::ssize(ensemble.members());
  py::array result = new_matrix(py::dtype::of<double>(), 1, count);
  ensemble.mean_of(items_of<const double>(values, 0), count,
                   static_cast<double*>(result.mutable_data()));
  return result;
}

inline void define_ensemble(py::module_& module) {
  py::class_<Ensemble>(module, "Ensemble", py::module_local())
      .def(py::init(&ensemble_from), py::keep_alive<1, 2>())
      .def("run", &run_ensemble)
      .def("try_run", &try_ensemble)
      .def("mean_of", &ensemble_mean);
}

}  // namespace fusemlp
