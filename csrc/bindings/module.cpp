// The extension module. It is compiled once, and linked with the kernels of each instruction set.
#include "base/random.hpp"
#include "bindings/columns.hpp"
#include "bindings/curvature.hpp"
#include "bindings/distributions.hpp"
#include "bindings/ensemble.hpp"
#include "bindings/gauss_newton.hpp"
#include "bindings/instruments.hpp"
#include "bindings/training.hpp"
#include "kernels/packed.hpp"

namespace fusemlp {
namespace {

bool evaluate(Evaluator& evaluator, const Source& inputs, const Source& targets,
              std::span<void* const> results) {
  const auto scaling = evaluator.model.scaling;
  const ModelSpec& model = evaluator.model.spec;
  const NoGil no_gil(inputs.rows * (model.size + model.quantized_bytes() / kBytes<Word>));
  return evaluator.run(scaling->applied_to(inputs), targets, results);
}

// Replaces a model's scaling. Each argument is an array of float64, or None.
void set_scaling(Model& model, py::handle input_shift, py::handle input_factor,
                 py::handle output_shift, py::handle output_factor) {
  const auto copy = [](py::handle array, Index size, Index padding) {
    const auto* items = items_of<const double>(array, size);
    if (items == nullptr) return std::vector<double>();
    std::vector<double> values(size + padding);
    std::copy_n(items, size, values.begin());
    return values;
  };
  require(input_shift.is_none() == input_factor.is_none() &&
              output_shift.is_none() == output_factor.is_none(),
          "A shift needs its factor.");
  const Index inputs = model.spec.inputs;
  const Index outputs = model.spec.outputs();
  model.scaling = std::make_shared<Scaling>(
      Scaling{copy(input_shift, inputs, vector_bytes()), copy(input_factor, inputs, vector_bytes()),
              copy(output_shift, outputs, 0), copy(output_factor, outputs, 0)});
}

// Converts linear outputs to the user's units. If those differ from the network's, the result is
// float64.
py::array unscale(const Model& model, py::array outputs) {
  const auto scaling = model.scaling;
  if (scaling->output_shift.empty()) return outputs;
  const Index width = model.spec.outputs();
  const Index rows = outputs.shape(0);
  const void* items = constants_of(model.spec, outputs, rows * width);
  py::array result = new_matrix(py::dtype::of<double>(), rows, width);
  auto* to = static_cast<double*>(result.mutable_data());
  const auto fill = [&](const auto* from) {
    for (Index at = 0; at < rows * width; at += width) {
      for (Index j = 0; j < width; ++j) {
        to[at + j] = from[at + j] * scaling->output_factor[j] + scaling->output_shift[j];
      }
    }
  };
  model.spec.is_double ? fill(static_cast<const double*>(items))
                       : fill(static_cast<const float*>(items));
  return result;
}

// Fills a list of arrays, and returns whether the input was finite.
bool run_evaluator(Evaluator& evaluator, py::handle given_inputs, py::handle given_targets,
                   const py::list& arrays) {
  const ModelSpec& model = evaluator.model.spec;
  const Source inputs = source_of(model, given_inputs, model.inputs);
  Source targets;
  if (evaluator.target_width > 0) {
    targets = source_of(model, given_targets, evaluator.target_width);
    require(targets.rows == inputs.rows, "An array changed its size while it was in use.");
  }
  std::vector<void*> results;
  results.reserve(evaluator.widths.size());
  for (const Index width : evaluator.widths) {
    results.push_back(numbers_of(model, arrays[results.size()], inputs.rows * width));
  }
  return inputs.rows == 0 || evaluate(evaluator, inputs, targets, results);
}

// The fast path of prediction. It returns None for any input that Python must check or convert.
py::object try_evaluator(Evaluator& evaluator, py::handle given, Index most_rows) {
  const ModelSpec& model = evaluator.model.spec;
  const auto inputs = dense_source(given, model.inputs);
  if (!inputs || inputs->rows == 0 || inputs->rows > most_rows || evaluator.target_width > 0 ||
      evaluator.widths.size() > 1) {
    return py::none();
  }
  py::array result = new_matrix(dtype_of(model), inputs->rows, evaluator.widths[0]);
  void* const items = result.mutable_data();
  if (!evaluate(evaluator, *inputs, {}, {&items, 1})) return py::none();
  return unscale(evaluator.model, std::move(result));
}

// Samples classes from the softmax of each row of logits, by inverting its distribution function
// at `uniforms` (draws x rows). Returns None if a logit is NaN or infinitely large.
template <class T>
py::object choose_classes(const py::array& logits, const py::array& uniforms) {
  require(logits.ndim() == 2 && uniforms.ndim() == 2 && uniforms.shape(1) == logits.shape(0),
          "The draws do not fit the logits.");
  const Index rows = logits.shape(0);
  const Index classes = logits.shape(1);
  const T* z = items_of<const T>(logits, 0);
  const auto* numbers = items_of<const double>(uniforms, 0);
  py::array result = new_matrix(py::dtype::of<std::int64_t>(), uniforms.shape(0), rows);
  auto* chosen = static_cast<std::int64_t*>(result.mutable_data());
  std::vector<double> edges(classes);
  for (Index row = 0; row < rows; ++row, z += classes) {
    const T top = *std::max_element(z, z + classes);
    double total = 0;
    for (Index i = 0; i < classes; ++i) edges[i] = total += std::exp(z[i] - top);
    if (std::isnan(total)) return py::none();
    for (Index at = row; at < uniforms.size(); at += rows) {
      chosen[at] =
          std::upper_bound(edges.begin(), edges.end() - 1, numbers[at] * total) - edges.begin();
    }
  }
  return result;
}

// Applies a function of one number in place.
template <double (*Function)(double)>
void transform(const py::array& values) {
  for (double& x : std::span(items_of<double>(values, 0), values.size())) x = Function(x);
}
double complementary_error(double x) { return std::erfc(x); }
// NOLINTNEXTLINE(concurrency-mt-unsafe): the GIL is held
double log_gamma(double x) { return std::lgamma(x); }

void softplus(const py::array& values) {
  values.itemsize() == sizeof(double)
      ? softplus_in_place(items_of<double>(values, 0), values.size())
      : softplus_in_place(items_of<float>(values, 0), values.size());
}

// Copies a flat array of the model's type. The model's threads share the page faults too.
py::array copy_of(const Model& model, const py::array& flat) {
  const auto* from = static_cast<const char*>(constants_of(model.spec, flat, 0));
  py::array copy(flat.dtype(), flat.size());
  auto* to = static_cast<char*>(copy.mutable_data());
  for_parts_of_array(flat.nbytes(), 1, model.threads, [&](Range part) {
    std::memcpy(to + part.begin, from + part.begin, part.size());
  });
  return copy;
}

py::list list_from(const std::vector<std::string_view>& names) {
  py::list list;
  for (const std::string_view name : names) list.append(py::str(name.data(), name.size()));
  return list;
}

}  // namespace
}  // namespace fusemlp

// threadpoolctl knows a library by the functions that it exports.
extern "C" PYBIND11_EXPORT void fusemlp_limit_threads(int count) {
  fusemlp::thread_limit = std::max(count, 1);
}

PYBIND11_MODULE(native, module) {
  using namespace fusemlp;
  py::class_<Model>(module, "Model", py::module_local())
      .def(py::init([](Index inputs, py::handle stages, const py::array& parameters) {
             return std::make_unique<Model>(model_from(inputs, stages, parameters));
           }),
           py::keep_alive<1, 4>())
      .def("note_change", &Model::note_change)
      .def("set_scaling", &set_scaling)
      .def("unscale", &unscale)
      .def("copy_of", &copy_of)
      .def("move_towards", &move_towards)
      .def("has_finite_weights", [](Model& self) { return self.has_finite_weights(0); })
      .def("count_views", &Model::count_views)
      .def("set_threads", [](Model& self, std::int32_t most, bool is_default, bool is_unpinned) {
        self.threads = Threads{std::max(most, 1), is_default, is_unpinned};
      });

  py::class_<Evaluator>(module, "Evaluator", py::module_local())
      .def(py::init([](Model& model, py::handle cost, int quantity, py::handle nodes) {
             return Evaluator::make(model, cost_from(cost), static_cast<Quantity>(quantity),
                                    list_of<Index>(nodes));
           }),
           py::keep_alive<1, 2>())
      .def("run", &run_evaluator)
      .def("try_run", &try_evaluator);

  py::class_<PythonTrainer>(module, "Trainer", py::module_local())
      .def(py::init<Model&, py::handle>(), py::keep_alive<1, 2>())
      .def("configure", &PythonTrainer::configure)
      .def("run", &PythonTrainer::run)
      .def("try_step", &PythonTrainer::try_step)
      .def("forward", &PythonTrainer::forward)
      .def("backward", &PythonTrainer::backward)
      .def_static("update_together", &PythonTrainer::update_together)
      .def("tuning", &PythonTrainer::tuning);

  module.attr("activations") = list_from(activation_names());
  module.attr("costs") = list_from(cost_names());
  module.attr("optimizers") = list_from(rule_names());
  module.attr("vector_bytes") = vector_bytes();
  module.attr("has_openmp") = has_openmp();

  // NumPy lacks these, and the predicted distributions need them.
  module.def("softplus_in_place", &softplus);
  module.def("log_softmax", &log_softmax);
  module.def("erfc_in_place", &transform<complementary_error>);
  module.def("lgamma_in_place", &transform<log_gamma>);
  module.def("choose_classes", [](const py::array& logits, const py::array& uniforms) {
    return logits.itemsize() == sizeof(double) ? choose_classes<double>(logits, uniforms)
                                               : choose_classes<float>(logits, uniforms);
  });
  module.def("log_density", &log_density);
  module.def("sample", &sample);
  module.def("sample_counts", &sample_counts);
  module.def("shifted", &shifted);
  module.def("mixture_quantile", &mixture_quantile);
  module.def("bernoulli_moment", &bernoulli_moment);

  module.def("place_columns", &place_columns);
  module.def("look_up_tables", &look_up_tables);

  module.def("multiply_inverse", &multiply_inverse);
  module.def("multiply_pairs", &multiply_pairs);
  define_gauss_newton(module);

  module.def("limit_threads", &fusemlp_limit_threads);
  module.def("available_threads", &available_threads);
  define_ensemble(module);
  define_instruments(module);
  module.def("permute", [](const py::array& order, std::uint64_t seed, std::uint64_t counter,
                           Index first, Index last) {
    const std::span items(items_of<std::int64_t>(order, last), last);
    const NoGil no_gil(16 * (last - first));
    permute(items, first, draw(seed, counter));
  });
}
