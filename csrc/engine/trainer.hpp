// Runs many training steps in one parallel region, and allocates nothing in a step.
//
// First the threads share the rows of the batch, for the forward and backward passes. Then they
// share the weights: each sums its gradients over the whole batch and applies them at once. No sum
// is split between threads, so results do not depend on how many there are.
#pragma once

#include <exception>

#include "engine/job.hpp"
#include "engine/sweeps.hpp"
#include "engine/tuner.hpp"

namespace fusemlp {

template <class T>
class Trainer {
 public:
  Trainer(const Model<T>& model, CostSpec cost, Index rows, bool sparse_input)
      : model_(model),
        cost_(std::move(cost)),
        rows_(rows),
        sparse_(sparse_input),
        network_(model, rows, Backward::kParameters, sparse_input),
        sweeps_(model),
        targets_(rows, cost_.target_width),
        weights_(rows + kLanes<T>, 1),
        costs_(rows) {}

  [[nodiscard]] Index rows() const { return rows_; }
  [[nodiscard]] bool takes_sparse() const { return sparse_; }
  [[nodiscard]] Index target_width() const { return cost_.target_width; }
  [[nodiscard]] const Model<T>& model() const { return model_; }

  // Returns how many steps ran, and why it stopped.
  std::pair<Index, Outcome> run(const Job<T>& job, const Method<T>& method) {
    prepare(job.threads);
    if (job.weights == nullptr) std::fill(weights_.begin(), weights_.end(), T{1});
    flags_.outcome = Outcome::kFine;
    Index done = 0;
    double now = seconds_now();
    const double deadline = now + job.seconds;
    do {
      const Index first = done;
      const double start = now;
      const Way& way = ways_[tuner_.way()];
      const double until = std::min(deadline, now + tuner_.slice_seconds());
      flags_.stop = false;
      run_team(way.team, [&](Worker& worker) {
        const Index last = run_steps({job, method, way}, first, until, worker);
        if (worker.rank == 0) done = last;
      });
      if (method.rule) advance(*method.counters, done - first, method);
      if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
      now = seconds_now();
      tuner_.report(now - start, job.bounds[done] - job.bounds[first]);
    } while (done < job.steps && now < deadline && flags_.outcome == Outcome::kFine);
    // Skipped zeros can hide a broken weight from the cost.
    if (flags_.outcome == Outcome::kFine && method.rule && !is_sound(method)) {
      flags_.outcome = Outcome::kDiverged;
    }
    return {done, flags_.outcome};
  }

 private:
  using Plan = typename Network<T>::Plan;

  struct Way {
    Index team;
    std::optional<Plan> plan;  // none if every pass is cut by rows
    bool operator==(const Way&) const = default;
  };

  struct Call {
    const Job<T>& job;
    const Method<T>& method;
    const Way& way;
  };

  // Rows that a thread takes through all the stages at a time, when nothing makes it wait.
  [[nodiscard]] Index block_rows() const {
    return model_.size * Index{sizeof(T)} < (Index{1} << 18U) ? KNOB(BLOCK, 128) : kBlockRows;
  }

  [[nodiscard]] Index step_cycles() const {
    return 3 * rows_ * network_.row_cycles() + 4 * model_.size / kLanes<T>;
  }

  // Lists the ways to run a step, with the likeliest first, and makes room for their threads.
  void prepare(const Threads& threads) {
    // A thread should have about 2 us of work between its barriers.
    const Index team = threads.for_work(step_cycles(), KNOB(GRAIN, 8000));
    if (team == team_ && threads.exact == exact_) return;
    while (std::ssize(hands_) < team) {
      hands_.push_back({network_.make_workspace(), Head<T>(cost_, model_.outputs(), rows_)});
    }
    std::vector<Way> ways;
    const auto offer = [&](Index size, double eagerness) {
      Way way{size, network_.plan(rows_, size, eagerness)};
      if (way.plan == network_.plan(rows_, size, 0)) way.plan.reset();
      if (std::find(ways.begin(), ways.end(), way) == ways.end()) ways.push_back(way);
    };
    offer(team, KNOB(EAGER, 100) / 100.);
    if (!threads.exact) {
      for (Index size = team / 2; size > 1; size /= 2) offer(size, 1);
      offer(1, 0);
      offer(team, 4);
      offer(team, 0.25);
    }
    tuner_ = Tuner(ways.size());
    ways_ = std::move(ways);
    team_ = team;
    exact_ = threads.exact;
  }

  // Returns the step after the last that ran.
  Index run_steps(const Call& call, Index first, double until, Worker& worker) {
    // Reading the clock takes 30 ns, so do it once in about 10 us.
    const Index between_clocks = ceil_div(40000, step_cycles() + 1000);
    Index next_clock = first + between_clocks;
    for (Index index = first; index < call.job.steps; ++index) {
      Counters counters = call.method.rule ? *call.method.counters : Counters{};
      advance(counters, index - first, call.method);
      const Step step{.rows = call.job.bounds[index + 1] - call.job.bounds[index],
                      .drops = call.method.rule.has_value(),
                      .dropout_key = draw(call.method.dropout_seed, counters.steps),
                      .dropout_factor = call.job.settings[index].dropout_factor};
      if (!propagate(call, step, index, worker)) return index;
      worker.wait();
      if (worker.rank == worker.size - 1) {
        report(call, step, index);
        if (index + 1 == next_clock) {
          next_clock += between_clocks;
          if (seconds_now() >= until) flags_.stop = true;
        }
      }
      if (!update(call, step, call.job.settings[index], counters, worker)) return index;
      worker.wait();
      if (flags_.stop) return index + 1;
    }
    return call.job.steps;
  }

  static void advance(Counters& counters, Index steps, const Method<T>& method) {
    counters.steps += steps;
    counters.updates += steps;
    if (method.average != nullptr) counters.blends += steps;
  }

  // The plan holds only for the team that it was made for, and the runtime may grant fewer.
  static const Plan* plan_for(const Way& way, Member member) {
    return way.plan && member.size == way.team ? &*way.plan : nullptr;
  }

  // Forward, cost and backward. Returns false if the user's cost threw.
  bool propagate(const Call& call, const Step& step, Index index, Worker& worker) {
    const Job<T>& job = call.job;
    Hand& hand = hands_[worker.rank];
    const Plan* plan = plan_for(call.way, worker);
    const Selection selection{job.order, job.bounds[index]};
    const HeadBatch<T> batch{
        network_.output().value, targets_,      network_.output().gradient,
        weights_.data(),         costs_.data(), static_cast<T>(job.settings[index].gradient_scale)};
    if (call.method.reports_squares) sweeps_.square(model_.parameters, true, worker);
    const Range mine = share_of(worker, step.rows, 1).rows;
    const Index most = plan != nullptr || call.method.own_cost ? step.rows : block_rows();
    const Index blocks = mine.size() <= most ? 1 : ceil_div(mine.size(), most);
    for (Index block = 0; block < blocks; ++block) {
      const Range rows = mine.part(block, blocks, 8);
      if (!network_.gather_input(job.inputs, selection, rows)) flags_.outcome = Outcome::kBadInput;
      gather<T>(job.targets, selection, rows, targets_);
      if (job.weights != nullptr) {
        for (Index row = rows.begin; row < rows.end; ++row) {
          weights_[row] = job.weights[selection[row]];
        }
      }
      network_.forward(step, rows, plan, worker, *hand.workspace);
      if (!call.method.own_cost) {
        hand.head.cost(batch, rows);
      } else if (!call_out([&] { call.method.own_cost(batch, step.rows); }, worker)) {
        return false;
      }
      network_.backward(step, rows, plan, worker, *hand.workspace);
    }
    return true;
  }

  void report(const Call& call, const Step& step, Index index) {
    const double cost = sum_terms<double>(step.rows, [&](Index row) { return costs_[row]; });
    call.job.reports[index] = {cost, call.method.reports_squares ? sweeps_.total_squares() : 0};
    if (flags_.outcome == Outcome::kFine && !std::isfinite(cost)) {
      flags_.outcome = Outcome::kDiverged;
    }
    // Processes that share gradients must all run the same steps.
    if (flags_.outcome != Outcome::kFine && !call.method.share_gradient) flags_.stop = true;
  }

  // Returns false if sharing the gradient threw.
  bool update(const Call& call, const Step& step, const StepSettings& settings,
              const Counters& counters, Worker& worker) {
    const Method<T>& method = call.method;
    const auto sum_gradients = [&](const Updater<T>& updater) {
      network_.update(step, updater, plan_for(call.way, worker), worker,
                      *hands_[worker.rank].workspace);
    };
    if (method.gradient != nullptr) sum_gradients({method.gradient, !method.rule});
    if (!method.rule) return true;
    const Updater<T> updater(*method.rule, settings, counters.updates + 1, model_.parameters,
                             method.state, model_.size);
    if (method.gradient == nullptr) {
      sum_gradients(updater);
    } else {
      if (method.share_gradient && !call_out(method.share_gradient, worker)) return false;
      worker.wait();
      sweeps_.apply(method.gradient, clip_factor(method, worker), updater, worker);
    }
    if (method.max_norm > 0) {
      worker.wait();
      sweeps_.bound_norms(static_cast<T>(method.max_norm), worker);
    }
    if (method.average != nullptr) {
      worker.wait();
      const double decay = method.average_decay;
      const double share = (1 - decay) / bias_correction(decay, counters.blends + 1);
      sweeps_.blend(method.average, static_cast<T>(share), worker);
    }
    return true;
  }

  T clip_factor(const Method<T>& method, Worker& worker) {
    if (method.clip_norm == 0) return 1;
    sweeps_.square(method.gradient, false, worker);
    worker.wait();
    return static_cast<T>(std::min(1.0, method.clip_norm / std::sqrt(sweeps_.total_squares())));
  }

  // Runs the caller's code on one thread, in the default floating-point mode.
  template <class Code>
  bool call_out(const Code& code, Worker& worker) {
    worker.wait();
    if (worker.rank == 0) {
      try {
        const FloatMode mode(FloatMode::kDefault);
        code();
      } catch (...) {
        error_ = std::current_exception();
      }
    }
    worker.wait();
    return !error_;
  }

  // Adam's second moment is checked too: at infinity it would freeze its weight in silence.
  [[nodiscard]] bool is_sound(const Method<T>& method) const {
    return all_finite(model_.parameters, model_.size) &&
           (method.rule->slots < 2 || all_finite(method.state + model_.size, model_.size));
  }

  // What each thread has to itself.
  struct Hand {
    std::unique_ptr<Workspace<T>> workspace;
    Head<T> head;
  };

  const Model<T>& model_;
  CostSpec cost_;
  Index rows_;
  bool sparse_;
  Network<T> network_;
  Sweeps<T> sweeps_;
  Buffer<T> targets_;
  Aligned<T> weights_;
  Aligned<T> costs_;
  std::vector<Hand> hands_;
  std::vector<Way> ways_;
  Tuner tuner_;
  Index team_ = 0;
  bool exact_ = false;
  std::exception_ptr error_;
  struct alignas(kCacheLine) {
    std::atomic<Outcome> outcome{Outcome::kFine};
    bool stop = false;  // written between a step's barriers, and read after its last
  } flags_;
};

}  // namespace fusemlp
