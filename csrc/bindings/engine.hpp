// The Python classes of one floating-point type.
#pragma once

#include <pybind11/stl.h>

#include "bindings/arrays.hpp"
#include "bindings/gil.hpp"
#include "engine/evaluator.hpp"
#include "engine/peak.hpp"
#include "engine/trainer.hpp"

namespace fusemlp {

// A negative count is a default, which the runtime may lower. `exact` is set by tests.
inline bool exact_threads = false;
inline Threads threads_from(Index count) {
  return {.most = std::max<Index>(std::abs(count), 1), .exact = exact_threads, .capped = count < 0};
}

template <class Value>
Value field(py::handle object, const char* name) {
  return object.attr(name).cast<Value>();
}

inline CostSpec cost_from(py::handle cost) {
  return {field<std::string>(cost, "name"), field<Index>(cost, "target_width"),
          field<std::vector<double>>(cost, "settings")};
}

template <class T>
Model<T> model_from(Index inputs, const py::iterable& stages, const py::array& parameters) {
  Model<T> model{inputs, {}, items_of<T>(parameters, 0), parameters.size()};
  for (const py::handle stage : stages) {
    StageSpec& spec =
        model.stages.emplace_back(StageSpec{field<std::string>(stage, "kind"),
                                            field<Index>(stage, "width"),
                                            {},
                                            field<std::string>(stage, "activation"),
                                            field<std::vector<double>>(stage, "settings")});
    for (const py::handle item : stage.attr("tensors")) {
      const Tensor& tensor = spec.tensors.emplace_back(Tensor{
          field<Index>(item, "offset"), field<Index>(item, "rows"), field<Index>(item, "columns"),
          field<Index>(item, "stride"), field<bool>(item, "transposed"),
          field<bool>(item, "is_weight"), field<double>(item, "rate_factor")});
      require(tensor.stride == padded_stride<T>(tensor.columns) && tensor.offset >= 0 &&
                  tensor.offset + tensor.rows * tensor.stride <= model.size,
              "A tensor lies outside the parameters.");
    }
  }
  require(!model.stages.empty() && model.stages.back().kind == "affine",
          "A model ends in an affine stage.");
  return model;
}

// cost(outputs, targets, weights, gradient_scale, gradients, costs) fills the last two.
template <class T>
auto own_cost_from(py::handle cost, Index width, Index target_width) {
  return [=](const HeadBatch<T>& batch, Index rows) {
    const py::gil_scoped_acquire gil;
    const auto view = [&](const T* data, Index stride, Index columns) {
      return py::array_t<T>({rows, columns}, {stride * Index{sizeof(T)}, Index{sizeof(T)}}, data,
                            cost);
    };
    cost(view(batch.outputs.data, batch.outputs.stride, width),
         view(batch.targets.data, batch.targets.stride, target_width), view(batch.weights, 1, 1),
         batch.gradient_scale, view(batch.results.data, batch.results.stride, width),
         view(batch.costs, 1, 1));
  };
}

// Reads a fusemlp._core.Method, which must outlive the result.
template <class T>
Method<T> method_from(const Trainer<T>& trainer, py::handle given) {
  const Index size = trainer.model.size;
  Method<T> method;
  if (!given.attr("rule").is_none()) {
    const auto [name, beta2, epsilon, corrects_epsilon] =
        field<std::tuple<std::string, double, double, bool>>(given, "rule");
    Rule<T> rule = Rule<T>::named(name);
    rule.beta2 = beta2;
    rule.epsilon = epsilon;
    rule.corrects_epsilon = corrects_epsilon;
    method.rule = rule;
    method.state = items_of<T>(given.attr("state"), rule.slots * size);
    method.counters =
        reinterpret_cast<Counters*>(items_of<std::int64_t>(given.attr("counters"), 3));
    require(method.state != nullptr && method.counters != nullptr, "A rule needs its state.");
  }
  method.dropout_seed = field<std::uint64_t>(given, "dropout_seed");
  method.gradient = items_of<T>(given.attr("gradient"), size);
  method.clip_norm = field<double>(given, "clip_norm");
  method.max_norm = field<double>(given, "max_norm");
  method.average = items_of<T>(given.attr("average"), size);
  method.average_decay = field<double>(given, "average_decay");
  method.reports_squares = field<bool>(given, "reports_squares");
  if (const py::handle cost = given.attr("own_cost").ptr(); !cost.is_none()) {
    method.own_cost = own_cost_from<T>(cost, trainer.model.outputs(), trainer.target_width);
  }
  if (const py::handle share = given.attr("share_gradient").ptr(); !share.is_none()) {
    method.share_gradient = [share] {
      const py::gil_scoped_acquire gil;
      share();
    };
  }
  return method;
}

template <class T>
std::pair<Index, int> train(Trainer<T>& trainer, const Method<T>& method, py::handle inputs,
                            py::handle targets, py::handle weights, py::handle order,
                            const py::array& bounds, const py::array& settings,
                            const py::array& reports, Index threads, double seconds) {
  Job<T> job{.inputs = source_of<T>(inputs, trainer.model.inputs),
             .targets = source_of<T>(targets, trainer.target_width),
             .bounds = items_of<const std::int64_t>(bounds, 2),
             .steps = bounds.size() - 1,
             .threads = threads_from(threads),
             .seconds = seconds};
  const Index rows = job.inputs.rows;
  const Range places{job.bounds[0], job.bounds[job.steps]};
  job.weights = items_of<const T>(weights, rows);
  job.order = items_of<const std::int64_t>(order, places.end);
  job.settings = reinterpret_cast<const StepSettings*>(
      items_of<const double>(settings, job.steps * Index{sizeof(StepSettings) / sizeof(double)}));
  job.reports = reinterpret_cast<StepReport*>(items_of<double>(reports, 2 * job.steps));
  bool fits = job.targets.rows == rows && places.begin >= 0 &&
              job.inputs.is_sparse() == trainer.takes_sparse;
  for (Index step = 0; step < job.steps; ++step) {
    const Index batch = job.bounds[step + 1] - job.bounds[step];
    fits = fits && batch >= 0 && batch <= trainer.rows;
  }
  require(fits && (job.order != nullptr || places.end <= rows), "The batches do not fit the data.");
  const NoGil no_gil;
  const auto [steps, outcome] = trainer.run(job, method);
  return {steps, static_cast<int>(outcome)};
}

// Returns None if the input is not finite.
template <class T>
py::object evaluate(Evaluator<T>& evaluator, const Source& inputs, py::handle given_targets,
                    Index threads) {
  Source targets;
  if (evaluator.needs_targets()) {
    targets = source_of<T>(given_targets, evaluator.target_width());
    require(targets.rows == inputs.rows, "The targets do not fit the data.");
  }
  py::array_t<T> result({inputs.rows, evaluator.width()});
  T* items = result.mutable_data();
  bool finite = false;
  {
    // Giving up the GIL for a microsecond of work would cost a waiting server more than it gains.
    std::optional<NoGil> no_gil;
    if (inputs.rows * evaluator.model().size > (Index{1} << 16U)) no_gil.emplace();
    finite = evaluator.run(inputs, targets, threads_from(threads), items);
  }
  return finite ? py::object(std::move(result)) : py::none();
}

template <class T>
void bind_engine(py::module_ module) {
  py::class_<Model<T>>(module, "Model", py::module_local())
      .def(py::init(&model_from<T>), py::keep_alive<1, 4>());

  const py::class_<Method<T>> method(module, "Method", py::module_local());

  py::class_<Trainer<T>>(module, "Trainer", py::module_local())
      .def(py::init([](const Model<T>& model, py::handle cost, Index rows, bool sparse) {
             return std::make_unique<Trainer<T>>(model, cost_from(cost), rows, sparse);
           }),
           py::keep_alive<1, 2>())
      .def("method", &method_from<T>, py::keep_alive<0, 2>())
      .def("run", &train<T>);

  py::class_<Evaluator<T>>(module, "Evaluator", py::module_local())
      .def(py::init([](const Model<T>& model, py::handle cost, int answer, Index node) {
             return std::make_unique<Evaluator<T>>(model, cost_from(cost),
                                                   static_cast<Answer>(answer), node);
           }),
           py::keep_alive<1, 2>())
      .def("run",
           [](Evaluator<T>& self, py::handle inputs, py::handle targets, Index threads) {
             return evaluate(self, source_of<T>(inputs, self.model().inputs), targets, threads);
           })
      // The short way for serving. It returns None for all that needs Python's attention.
      .def("try_run", [](Evaluator<T>& self, py::handle inputs, Index most_rows, Index threads) {
        const auto source = dense_source(inputs, self.model().inputs);
        if (!source || source->rows == 0 || source->rows > most_rows) return py::object(py::none());
        return evaluate(self, *source, py::none(), threads);
      });

  module.def("multiply_add_rate", &multiply_add_rate<T>, py::call_guard<NoGil>());
}

extern template void bind_engine<float>(py::module_);
extern template void bind_engine<double>(py::module_);

}  // namespace fusemlp
