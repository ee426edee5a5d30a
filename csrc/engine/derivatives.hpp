// Rewrites a model so that its outputs are derivatives by its inputs.
#pragma once

#include "engine/model.hpp"
#include "layers/head.hpp"
#include "layers/kinds.hpp"

namespace fusemlp {

// Returns the stages that do the work of one on Taylor polynomials. A stage that is linear, or
// linear in pieces, takes them as it is.
inline std::vector<StageSpec> on_polynomials(const StageSpec& stage) {
  const std::vector<Tensor>& tensors = stage.tensors;
  const auto make = [&](const StageKind& kind, Range own, std::string activation = "identity",
                        std::vector<double> settings = {0}) {
    const auto end = tensors.begin() + std::min(own.end, std::ssize(tensors));
    return StageSpec{
        std::string(kind.name), stage.width,         {tensors.begin() + own.begin, end},
        std::move(activation),  std::move(settings), nullptr};
  };
  const auto is = [&](const StageKind& kind) { return stage.kind == kind.name; };
  using namespace kinds;
  if (is(kAffine)) {
    std::vector stages{make(kAffine, {0, 1}),
                       make(kTaylorActivation, {1, 2}, stage.activation, stage.settings)};
    stages[1].is_in_place = true;
    return stages;
  }
  if (is(kActivation)) return {make(kTaylorActivation, {}, stage.activation, stage.settings)};
  if (is(kGate)) return {make(kTaylorGate, {}, stage.activation, stage.settings)};
  if (is(kSoftmax)) return {make(kTaylorSoftmax, {})};
  if (is(kRmsNorm))
    return {make(kTaylorNorm, {}, "", {stage.settings[0], 0}), make(kScale, {0, 1})};
  if (is(kLayerNorm) || is(kBatchNorm)) {
    return {is(kLayerNorm) ? make(kTaylorNorm, {}, "", {stage.settings[0], 1})
                           : make(kTaylorStandardize, {2, 4}, "", {stage.settings[1]}),
            make(kScale, {0, 1}), make(kTaylorActivation, {1, 2})};
  }
  return {stage};
}

// Returns a model with the same tensors, whose outputs are the derivatives. With none, it returns
// the model as it is. Python has refused the layers that cannot give them.
inline ModelSpec differentiated(ModelSpec model, const DerivativeSpec& derivatives) {
  if (derivatives.inputs.empty()) return model;
  std::vector<StageSpec> stages;
  const auto add = [&](const StageKind& kind, Index width, std::vector<double> settings = {0},
                       std::string activation = "") {
    stages.push_back(
        {std::string(kind.name), width, {}, std::move(activation), std::move(settings), nullptr});
  };
  add(kinds::kTaylorSeed, model.inputs);
  for (const StageSpec& stage : model.stages)
    std::ranges::move(on_polynomials(stage), std::back_inserter(stages));
  for (const auto& [name, columns] : derivatives.links) {
    const Index width = stages.back().width;
    add(kinds::kFork, width);
    add(kinds::kTaylorColumns, columns.size(), {static_cast<double>(columns.begin)});
    add(name == "softmax" ? kinds::kTaylorSoftmax : kinds::kTaylorActivation, columns.size(), {0},
        name);
    add(kinds::kConcatenation, width + columns.size());
  }
  model.taylor = TaylorTable(derivatives.inputs);
  std::vector<double> sources;
  for (std::size_t i = 0; i < derivatives.inputs.size(); ++i) {
    const MultiIndex& inputs = derivatives.inputs[i];
    const Index column = derivatives.columns.at(i);
    if (column < 0 || column >= stages.back().width || std::ssize(inputs) > kMostOrder ||
        (!inputs.empty() && (inputs.front() < 0 || inputs.back() >= model.inputs)))
      throw std::invalid_argument("The model has no such derivative.");
    sources.insert(sources.end(), {static_cast<double>(model.taylor.number_of(inputs)),
                                   static_cast<double>(column), TaylorTable::factorials(inputs)});
  }
  add(kinds::kTaylorCollect, std::ssize(derivatives.inputs), std::move(sources));
  model.stages = std::move(stages);
  return model;
}

}  // namespace fusemlp
