// All that the bindings see of the engine. A void pointer points to items of the model's type.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "engine/model.hpp"
#include "engine/plan.hpp"
#include "layers/head.hpp"
#include "optim/parameter_passes.hpp"

namespace fusemlp {

// What an evaluator computes. Both Jacobians give the linear outputs, and then their derivatives.
// Within a row, those are ordered input by input, or output by output.
enum class Quantity : std::uint8_t {
  kNodes,
  kProbabilities,
  kJacobianByInputs,
  kJacobianByOutputs,
  kCosts,
  kInputGradients
};

// Runs rows through a model without changing it. Any number of threads may call at once.
class Evaluator {
 public:
  // For Quantity::kNodes, node i is the output of the first i stages, and no nodes stand for the
  // last. With an external cost, the targets are its gradient by the linear outputs.
  static std::unique_ptr<Evaluator> make(Model& model, const CostSpec& cost, Quantity quantity,
                                         std::vector<Index> nodes);
  virtual ~Evaluator() = default;

  // Fills a packed matrix for each of `widths`. Returns whether the input was finite.
  virtual bool run(const Source& inputs, const Source& targets, std::span<void* const> results) = 0;
  // Does the same on the calling thread alone, which must be one of a running team.
  virtual bool run_alone(const Source& inputs, std::span<void* const> results) = 0;
  // Returns roughly the cycles that one dense row takes.
  [[nodiscard]] virtual Index row_cycles() const = 0;

  Model& model;
  // This is 0 if the evaluator takes no targets.
  const Index target_width;
  std::vector<Index> widths;

 protected:
  Evaluator(Model& model, Index target_width) : model(model), target_width(target_width) {}
};

// The counts that Python keeps for a model. The engine advances them with each step, so no
// interrupt can come between a step and its count.
struct Counters {
  // This counts the steps since the model was made. Dropout masks depend on it.
  std::int64_t steps;
  // This counts the updates by the optimizer that owns the slots.
  std::int64_t updates;
  // This counts the updates of the moving average.
  std::int64_t averaged;
};

// An optimizer's rule and state. Its slots are the numbers that it keeps for each parameter, such
// as Adam's moments, in arrays that are laid out like the parameters.
struct Optimizer {
  RuleSpec rule;
  void* slots = nullptr;
  Index slot_items = 0;
  Counters* counters = nullptr;
  // For each tensor, this counts the updates during which it was frozen.
  std::int64_t* missed = nullptr;
  std::uint64_t dropout_seed = 0;
  // For both limits, 0 means none.
  double clip_norm = 0;
  double max_norm = 0;
  // Unless this is null, it has each parameter's lower bound, and then each one's upper bound.
  const void* bounds = nullptr;
  // These apply after the bounds, and only with them.
  std::vector<AscendingRun> ascending;
};

// Returns the factor that brings a gradient's norm within a limit, of which 0 means none.
inline double clip_factor(double norm, double limit) {
  return limit > 0 && norm > limit ? limit / norm : 1;
}

// A moving average of the parameters.
struct Average {
  void* values = nullptr;
  double decay = 0;
};

// A batch for the caller's cost, which fills `gradients` and `costs`. Strides are in items.
struct CostCall {
  Index rows;
  Matrix<void> outputs;
  Matrix<void> targets;
  const void* weights;
  double gradient_scale;
  Matrix<void> gradients;
  void* costs;
};

// Says what the steps of a trainer do with their gradients.
struct Optimization {
  // Without an optimizer, steps only add to `gradient`, and dropout is off.
  std::optional<Optimizer> optimizer;
  // If this is set, a gradient is stored here before it is applied.
  void* gradient = nullptr;
  // With sparse updates, this mask has a bit for each input that the stored gradient touches.
  Mask* touched = nullptr;
  Average average;
  bool reports_squares = false;
  // If this is set, a step only stores its gradient, for Trainer::update().
  bool defers_update = false;
  // These callbacks run on one thread while the others wait, and may throw. If the cost is external
  // and `cost` is empty, the targets are taken as the gradient by the linear outputs.
  std::function<void(const CostCall&)> cost;
  std::function<void()> share_gradient;
  // This replaces the moments by those of all processes' rows, and returns how many those are.
  std::function<Index(const Moments&)> share_moments;
};

// What one step reports to Python.
struct StepReport {
  double cost;     // the sum over the batch's rows, each times its weight
  double squares;  // the sum of the squared weights before the update, if asked for
};

// The sums of the weighted costs and of the sample weights over all the steps so far.
struct Totals {
  double cost;
  double weight;
};

// The steps of one call.
struct Batches {
  Source inputs;
  Source targets;
  const void* weights = nullptr;
  const std::int64_t* order = nullptr;
  // Step i takes the rows order[bounds[i]] to order[bounds[i + 1] - 1].
  const std::int64_t* bounds = nullptr;
  const StepSettings* settings = nullptr;
  Index steps = 0;
  // The reports and the totals may be null.
  StepReport* reports = nullptr;
  Totals* totals = nullptr;
  // The call returns after about this long, even if steps are left.
  double seconds = 0;
  // A guarded step first proves that it cannot make a weight NaN or infinite. After unguarded steps
  // the weights are scanned instead, which costs too much for a single step.
  bool is_guarded = false;
};

// Says why a call of a trainer ended. A guarded step that might ruin the weights changes nothing,
// and ends with kRisky. The caller may then copy the model, and take the step without the guard.
enum class Outcome : std::uint8_t { kFine, kDiverged, kBadInput, kRisky };

// All that decides the buffers of a trainer.
struct TrainerSpec {
  CostSpec cost;
  // No batch has more rows than this.
  Index rows = 0;
  bool takes_sparse = false;
  bool gives_input_gradient = false;
  // These are the numbers of the frozen tensors, in ascending order.
  std::vector<Index> frozen;
  // If this is set, the trainer changes these parameters, and the model's own hold their average.
  void* parameters = nullptr;
  // If this is set, a sparse first layer and embedding tables are updated only where a batch
  // touches them. With plain SGD and no penalty or decay, that is the same as updating them whole.
  bool updates_sparsely = false;
  // If this is set, a float32 model's products run on 16-bit integers where that is faster.
  bool rounds = false;
  // This is empty, or has a factor on the rate of each tensor.
  std::vector<double> rate_factors;
};

// Changes a model. One thread may call it at a time.
class Trainer {
 public:
  static std::unique_ptr<Trainer> make(Model& model, const TrainerSpec& spec);
  virtual ~Trainer() = default;

  virtual void configure(Optimization optimization) = 0;

  // Takes fused steps, and returns how many and why it stopped. A step whose input or cost is not
  // finite changes nothing.
  virtual std::pair<Index, Outcome> run(const Batches& batches) = 0;

  // These three take a step in parts, for a gradient that the caller computes. `first_row` counts
  // the rows of all the forward passes since the last update, so that each has its own dropout
  // masks. The matrices that they fill have no padding.
  virtual Outcome forward(const Source& inputs, Index first_row, double dropout_factor,
                          void* outputs) = 0;
  virtual Outcome backward(const Source& output_gradient, bool adds, void* input_gradient) = 0;
  // This applies the stored gradient times a factor. It `is_guarded` if the caller has found that
  // product's norm to be safe.
  virtual Outcome update(const StepSettings& settings, double factor, bool is_guarded) = 0;

  // Returns the stored gradient's norm, and the largest with which an update cannot ruin the
  // weights. The first is NaN if they are not finite now.
  virtual std::pair<double, double> measure_gradient(const StepSettings& settings) = 0;

  // This counts the linear outputs, or the derivatives that the cost takes in their place.
  [[nodiscard]] virtual Index outputs() const = 0;
  [[nodiscard]] virtual const std::vector<Strategy>& strategies() const = 0;
  [[nodiscard]] virtual Index strategy_changes() const = 0;

  Model& model;
  const TrainerSpec spec;

 protected:
  Trainer(Model& model, TrainerSpec spec) : model(model), spec(std::move(spec)) {}
};

}  // namespace fusemlp
