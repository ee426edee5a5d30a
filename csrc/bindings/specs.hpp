// Reads the named tuples of fusemlp/_engine/specs.py.
#pragma once

#include "bindings/arrays.hpp"
#include "engine/interface.hpp"

namespace fusemlp {

template <class Value>
[[gnu::noinline]] Value field(py::handle object, const char* name) {
  return object.attr(name).cast<Value>();
}

template <class Value>
std::vector<Value> list_of(py::handle items) {
  std::vector<Value> values;
  for (const py::handle item : items) values.push_back(item.cast<Value>());
  return values;
}

inline DerivativeSpec derivatives_from(py::handle given) {
  DerivativeSpec spec;
  if (given.is_none()) return spec;
  for (const py::handle link : given.attr("links")) {
    spec.links.push_back({field<std::string>(link, "name"),
                          {field<Index>(link, "begin"), field<Index>(link, "end")}});
  }
  for (const py::handle inputs : given.attr("inputs"))
    spec.inputs.push_back(list_of<Index>(inputs));
  spec.columns = list_of<Index>(given.attr("columns"));
  return spec;
}

inline CostSpec cost_from(py::handle cost) {
  std::vector<CostSpec> heads;
  for (const py::handle head : cost.attr("heads")) heads.push_back(cost_from(head));
  return {field<std::string>(cost, "name"),
          field<Index>(cost, "target_width"),
          list_of<double>(cost.attr("settings")),
          list_of<double>(cost.attr("by_target")),
          std::move(heads),
          field<Index>(cost, "outputs"),
          field<double>(cost, "weight"),
          field<double>(cost, "emphasis"),
          derivatives_from(cost.attr("derivatives"))};
}

inline std::shared_ptr<const QuantizedWeights> quantized_from(py::handle given, Index inputs,
                                                              Index units) {
  if (given.is_none()) return nullptr;
  const py::array_t<std::int16_t, py::array::c_style> integers(given.attr("integers"));
  const QuantizedSpec spec{items_of<const std::int16_t>(integers, inputs * units),
                           inputs,
                           units,
                           items_of<const float>(given.attr("steps"), units),
                           items_of<const float>(given.attr("input_factors"), inputs),
                           field<int>(given, "input_bits"),
                           field<float>(given, "levels")};
  require(spec.input_bits == 8 || spec.input_bits == 16, "Inputs are rounded to 8 or 16 bits.");
  return std::make_shared<QuantizedWeights>(spec);
}

inline ModelSpec model_from(Index inputs, py::handle stages, const py::array& parameters) {
  ModelSpec model{
      inputs, {},           nullptr, parameters.size(), parameters.itemsize() == sizeof(double),
      0,      TaylorTable()};
  model.parameters = numbers_of(model, parameters, 0);
  for (const py::handle stage : stages) {
    const Index fan_in = model.stages.empty() ? inputs : model.outputs();
    StageSpec& spec = model.stages.emplace_back(StageSpec{field<std::string>(stage, "kind"),
                                                          field<Index>(stage, "width"),
                                                          {},
                                                          field<std::string>(stage, "activation"),
                                                          list_of<double>(stage.attr("settings")),
                                                          nullptr});
    spec.quantized = quantized_from(stage.attr("quantized"), fan_in, spec.width);
    for (const py::handle item : stage.attr("tensors")) {
      const Tensor& tensor = spec.tensors.emplace_back(Tensor{
          field<Index>(item, "offset"), field<Index>(item, "rows"), field<Index>(item, "columns"),
          field<Index>(item, "stride"), field<bool>(item, "transposed"),
          field<bool>(item, "is_weight"), field<double>(item, "rate_factor"), 1,
          field<bool>(item, "is_statistic"), false, model.tensors++});
      const Index stride = model.is_double ? padded_stride<double>(tensor.columns)
                                           : padded_stride<float>(tensor.columns);
      require(tensor.stride == stride && tensor.offset >= 0 &&
                  tensor.offset + tensor.rows * stride <= model.size,
              "A tensor lies outside the parameters.");
    }
  }
  require(!model.stages.empty() && model.stages.back().kind.ends_with("affine"),
          "A model ends in an affine stage.");
  return model;
}

inline RuleSpec rule_from(const ModelSpec& model, py::handle rule, py::handle bases) {
  RuleSpec spec{field<std::string>(rule, "name"),
                field<double>(rule, "beta2"),
                field<double>(rule, "epsilon"),
                field<bool>(rule, "corrects_epsilon"),
                {}};
  if (bases.is_none()) return spec;
  const auto side_from = [](const py::object& side) {
    return side.is_none() ? SideSpec{-1, -1}
                          : SideSpec{field<Index>(side, "state"), field<Index>(side, "proposal")};
  };
  for (const py::handle matrix : bases.attr("matrices")) {
    spec.matrices.push_back({field<Index>(matrix, "weight"), field<bool>(matrix, "has_bias"),
                             side_from(matrix.attr("left")), side_from(matrix.attr("right"))});
  }
  spec.proposal_items = static_cast<Index>(py::len(bases.attr("proposals")));
  spec.proposals = constants_of(model, bases.attr("proposals"), 0);
  spec.proposed_for = items_of<const std::int64_t>(bases.attr("proposed_for"), 1);
  require(spec.proposed_for != nullptr, "Proposals need the number of their update.");
  return spec;
}

inline Optimizer optimizer_from(const ModelSpec& model, py::handle given) {
  const py::object slots = given.attr("slots");
  auto* counters = reinterpret_cast<Counters*>(items_of<std::int64_t>(given.attr("counters"), 3));
  auto* missed = items_of<std::int64_t>(given.attr("missed"), model.tensors);
  require(counters != nullptr && missed != nullptr, "An optimizer needs its counters.");
  std::vector<AscendingRun> ascending;
  for (const py::handle run : given.attr("ascending")) {
    const auto [begin, end, step] = run.cast<std::tuple<Index, Index, Index>>();
    require(0 <= begin && step > 0 && step <= end - begin && end <= model.size,
            "A run lies outside the parameters.");
    ascending.push_back({{begin, end}, step});
  }
  return {rule_from(model, given.attr("rule"), given.attr("bases")),
          numbers_of(model, slots, 0),
          static_cast<Index>(py::len(slots)),
          counters,
          missed,
          field<std::uint64_t>(given, "dropout_seed"),
          field<double>(given, "clip_norm"),
          field<double>(given, "max_norm"),
          numbers_of(model, given.attr("bounds"), 2 * model.size),
          std::move(ascending)};
}

// Calls Python's cost(outputs, targets, weights, gradient_scale, gradients, costs), which fills the
// last two.
inline void call_cost(py::handle cost, const Trainer& trainer, const CostCall& call) {
  const py::gil_scoped_acquire gil;
  const py::dtype dtype = dtype_of(trainer.model.spec);
  const Index outputs = trainer.outputs();
  const auto view = [&](const void* data, Index stride, Index columns) {
    return py::array(dtype, {call.rows, columns}, {stride * dtype.itemsize(), dtype.itemsize()},
                     data, cost);
  };
  cost(view(call.outputs.data, call.outputs.stride, outputs),
       view(call.targets.data, call.targets.stride, trainer.spec.cost.target_width),
       view(call.weights, 1, 1), call.gradient_scale,
       view(call.gradients.data, call.gradients.stride, outputs), view(call.costs, 1, 1));
}

// The result points into `given`, which must outlive it.
inline Optimization optimization_from(const Trainer& trainer, py::handle given) {
  const ModelSpec& model = trainer.model.spec;
  Optimization optimization;
  if (const py::object optimizer = given.attr("optimizer"); !optimizer.is_none()) {
    optimization.optimizer = optimizer_from(model, optimizer);
  }
  optimization.gradient = numbers_of(model, given.attr("gradient"), model.size);
  optimization.touched =
      items_of<Mask>(given.attr("touched"), count_touched_words(model.size, model.tensors));
  optimization.average = {numbers_of(model, given.attr("average"), model.size),
                          field<double>(given, "average_decay")};
  optimization.reports_squares = field<bool>(given, "reports_squares");
  optimization.defers_update = field<bool>(given, "defers_update");
  if (const py::handle cost = given.attr("cost").ptr(); !cost.is_none()) {
    optimization.cost = [cost, &trainer](const CostCall& call) { call_cost(cost, trainer, call); };
  }
  if (const py::handle share = given.attr("share_gradient").ptr(); !share.is_none()) {
    optimization.share_gradient = [share] {
      const py::gil_scoped_acquire gil;
      share();
    };
  }
  if (const py::handle share = given.attr("share_moments").ptr(); !share.is_none()) {
    optimization.share_moments = [share, &model](const Moments& moments) {
      const py::gil_scoped_acquire gil;
      const py::dtype dtype = dtype_of(model);
      const py::array means(dtype, {Index{2}, moments.width},
                            {moments.means.stride * dtype.itemsize(), dtype.itemsize()},
                            moments.means.data, share);
      return share(means, moments.rows, moments.has_variance).cast<Index>();
    };
  }
  return optimization;
}

}  // namespace fusemlp
