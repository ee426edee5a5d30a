// All that the bindings see of the engine. A void pointer points to items of the model's type.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "engine/model.hpp"
#include "layers/head.hpp"

namespace fusemlp {

// The two Jacobians give the linear outputs, and then their derivatives: for each row, those by one
// input after another, or those of one output after another.
enum class Answer : std::uint8_t {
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
  // For Answer::kNodes, node i is the output of the first i stages. With an external cost, the
  // targets are its gradient by the linear outputs.
  static std::unique_ptr<Evaluator> make(Model& model, const CostSpec& cost, Answer answer,
                                         std::vector<Index> nodes);
  virtual ~Evaluator() = default;

  // Fills a packed matrix for each of `widths`. Returns whether the input was finite.
  virtual bool run(const Source& inputs, const Source& targets, std::span<void* const> results) = 0;

  Model& model;
  const Index target_width;  // 0 if it takes no targets
  std::vector<Index> widths;

 protected:
  Evaluator(Model& model, Index target_width) : model(model), target_width(target_width) {}
};

// The counts that Python keeps for a model. The engine advances them with each step, so no
// interrupt can come between a step and its count.
struct Counters {
  std::int64_t steps;    // since the model was made; dropout draws from it
  std::int64_t updates;  // by the optimizer that owns the slots
  std::int64_t blends;   // into the average
};

struct Optimizer {
  RuleSpec rule;
  void* slots = nullptr;
  Index slot_items = 0;
  Counters* counters = nullptr;
  std::int64_t* missed = nullptr;  // for each tensor, the updates during which it was frozen
  std::uint64_t dropout_seed = 0;
  double clip_norm = 0;  // 0 is no limit
  double max_norm = 0;
};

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

// What happens to a step's gradient. It holds for many steps.
struct Optimization {
  std::optional<Optimizer> optimizer;  // without one, steps add to `gradient`, with dropout off
  void* gradient = nullptr;            // if set, a gradient is stored here before it is applied
  Mask* touched = nullptr;  // a mask of its touched rows, for a trainer that goes by rows
  Average average;
  bool reports_squares = false;
  // These run on one thread while the others wait, and may throw. An external cost without the
  // first takes the targets as its gradient by the linear outputs.
  std::function<void(const CostCall&)> cost;
  std::function<void()> share_gradient;
};

struct StepReport {
  double cost;     // the sum over the batch's rows, each times its weight
  double squares;  // the sum of the squared weights before the update, if asked for
};

// Sums over all the rows that have been met.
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
  const std::int64_t* bounds = nullptr;  // step i takes places bounds[i] to bounds[i + 1] of order
  const StepSettings* settings = nullptr;
  Index steps = 0;
  StepReport* reports = nullptr;  // both may be null
  Totals* totals = nullptr;
  double seconds = 0;  // return after about this long, with steps left
  // Otherwise the weights are scanned for a NaN after the steps, which is too dear for one step.
  bool is_guarded = false;
};

// A guarded step that might ruin the weights changes nothing, and ends with kRisky. The caller may
// then copy the model, and take the step without the guard.
enum class Outcome : std::uint8_t { kFine, kDiverged, kBadInput, kRisky };

struct TrainerSpec {
  CostSpec cost;
  Index rows = 0;  // the most that a batch has
  bool takes_sparse = false;
  bool gives_input_gradient = false;
  std::vector<Index> frozen;   // the numbers of tensors, ascending
  void* parameters = nullptr;  // what it trains, if not the model's own
  // A sparse first layer and embedding tables are updated only where a batch touches them. With
  // plain SGD and no penalty or decay, that is the same as updating them whole.
  bool updates_sparsely = false;
};

// One way to run a step. All give the same bits.
struct Strategy {
  Index team = 1;
  std::vector<Partition> plan;  // for each stage, or empty if all are divided by rows

  bool operator==(const Strategy&) const = default;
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

  // A step in three parts, for a gradient from outside. `first_row` counts the rows of all the
  // forward passes since the last update, so that each has its own dropout. Matrices that they fill
  // are packed.
  virtual Outcome forward(const Source& inputs, Index first_row, void* outputs) = 0;
  virtual Outcome backward(const Source& output_gradient, bool adds, void* input_gradient) = 0;
  virtual Outcome update(const StepSettings& settings, bool is_guarded) = 0;

  [[nodiscard]] virtual const std::vector<Strategy>& strategies() const = 0;
  [[nodiscard]] virtual Index strategy_changes() const = 0;

  Model& model;
  const TrainerSpec spec;

 protected:
  Trainer(Model& model, TrainerSpec spec) : model(model), spec(std::move(spec)) {}
};

}  // namespace fusemlp
