// What one call asks of a Trainer.
#pragma once

#include <functional>

#include "engine/source.hpp"
#include "engine/team.hpp"
#include "layers/head.hpp"

namespace fusemlp {

// The counts that Python keeps for a model. The engine advances them, so no interrupt can come
// between a step and its count.
struct Counters {
  std::int64_t steps;    // since the model was made; dropout draws from it
  std::int64_t updates;  // by the optimizer that owns the state
  std::int64_t blends;   // into the average

  void advance(Index count, bool averaging) {
    steps += count;
    updates += count;
    if (averaging) blends += count;
  }
};

// How gradients change the model. It holds for a whole fit.
template <class T>
struct Method {
  std::optional<Rule<T>> rule;  // without one, gradients are added to `gradient`, dropout off
  T* state = nullptr;
  Counters* counters = nullptr;
  std::uint64_t dropout_seed = 0;
  T* gradient = nullptr;  // if set, a step's gradient is stored here before it is applied
  double clip_norm = 0;
  double max_norm = 0;
  T* average = nullptr;
  double average_decay = 0;
  bool reports_squares = false;
  // These run on one thread while the others wait, and may throw.
  std::function<void(const HeadBatch<T>&, Index rows)> own_cost;
  std::function<void()> share_gradient;
};

struct StepReport {
  double cost;     // the sum over the batch's rows, each times its weight
  double squares;  // the sum of the squared weights before the update, if asked for
};

template <class T>
struct Job {
  Source inputs;
  Source targets;
  const T* weights = nullptr;
  const std::int64_t* order = nullptr;
  const std::int64_t* bounds = nullptr;  // step i takes places bounds[i] to bounds[i + 1] of order
  const StepSettings* settings = nullptr;
  StepReport* reports = nullptr;
  Index steps = 0;
  Threads threads;
  double seconds = 0;  // return after about this long, with steps left
};

enum class Outcome : std::uint8_t { kFine, kBadInput, kDiverged };

}  // namespace fusemlp
