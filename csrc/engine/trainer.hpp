// Runs many training steps in one parallel region. Nothing is allocated in a step.
#pragma once

#include "engine/crew.hpp"
#include "engine/tuner.hpp"

namespace fusemlp {

template <class T>
class Trainer {
 public:
  Trainer(const Model<T>& model, const CostSpec& cost, Index rows, bool sparse_input)
      : model(model),
        rows(rows),
        target_width(cost.target_width),
        takes_sparse(sparse_input),
        crew_(model, cost, rows, sparse_input),
        step_cycles_(crew_.step_cycles()) {}

  // Returns how many steps ran, and why it stopped.
  std::pair<Index, Outcome> run(const Job<T>& job, const Method<T>& method) {
    list_ways(job.threads);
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
        // A plan holds only for the team that it was made for, and the runtime may grant fewer.
        const Plan* plan = way.plan && worker.size == way.team ? &*way.plan : nullptr;
        const Counters counters = method.rule ? *method.counters : Counters{};
        const Index last = run_steps({job, method, plan, first, counters}, until, worker);
        if (worker.rank == 0) done = last;
      });
      if (method.rule) method.counters->advance(done - first, method.average != nullptr);
      crew_.rethrow();
      now = seconds_now();
      tuner_.report(now - start, job.bounds[done] - job.bounds[first]);
    } while (done < job.steps && now < deadline && flags_.outcome == Outcome::kFine);
    if (flags_.outcome == Outcome::kFine && method.rule && !is_sound(method)) {
      flags_.outcome = Outcome::kDiverged;
    }
    return {done, flags_.outcome};
  }

  const Model<T>& model;
  const Index rows;  // the most that a batch has
  const Index target_width;
  const bool takes_sparse;

 private:
  using Plan = typename Crew<T>::Plan;

  struct Way {
    Index team;
    std::optional<Plan> plan;
    bool operator==(const Way&) const = default;
  };

  // Lists the ways to run a step, with the likeliest first.
  void list_ways(const Threads& threads) {
    // A thread needs about 2 us of work in a step to be worth its barriers.
    const Index team = threads.for_work(step_cycles_, 8000);
    if (!ways_.empty() && team == ways_.front().team && threads.exact == exact_) return;
    crew_.grow(team);
    std::vector<Way> ways;
    const auto offer = [&](Index size, double eagerness) {
      const Way way{size, crew_.plan(size, eagerness)};
      if (std::ranges::find(ways, way) == ways.end()) ways.push_back(way);
    };
    offer(team, 1);
    if (!threads.exact) {
      for (Index size = team / 2; size > 1; size /= 2) offer(size, 1);
      offer(1, 0);
      offer(team, 2);
      offer(team, 0.5);
    }
    tuner_ = Tuner(ways.size());
    ways_ = std::move(ways);
    exact_ = threads.exact;
  }

  // Returns the step after the last that ran.
  Index run_steps(typename Crew<T>::Task task, double until, Worker& worker) {
    // Reading the clock takes 30 ns, so do it once in about 10 us.
    const Index between_clocks = ceil_div(40000, step_cycles_ + 1000);
    for (Index to_clock = between_clocks; task.index < task.job.steps;) {
      if (!crew_.differentiate(task, worker)) break;
      worker.wait();
      if (worker.rank == worker.size - 1) {
        judge(task);
        if (--to_clock == 0) {
          to_clock = between_clocks;
          if (seconds_now() >= until) flags_.stop = true;
        }
      }
      if (!crew_.update(task, worker)) break;
      worker.wait();
      ++task.index;
      task.counters.advance(1, task.method.average != nullptr);
      if (flags_.stop) break;
    }
    return task.index;
  }

  void judge(const typename Crew<T>::Task& task) {
    const StepReport report = task.job.reports[task.index] = crew_.report(task);
    const bool bad_input = crew_.met_bad_input();
    if (!bad_input && std::isfinite(report.cost)) return;
    flags_.outcome = bad_input ? Outcome::kBadInput : Outcome::kDiverged;
    flags_.stop = true;
  }

  // Skipped zeros can hide a broken weight from the cost. Adam's second moment is checked too: at
  // infinity it would freeze its weight in silence.
  [[nodiscard]] bool is_sound(const Method<T>& method) const {
    return all_finite(model.parameters, model.size) &&
           (!method.rule || method.rule->slots < 2 ||
            all_finite(method.state + model.size, model.size));
  }

  Crew<T> crew_;
  Index step_cycles_;
  std::vector<Way> ways_;
  Tuner tuner_;
  bool exact_ = false;
  // One worker writes these between a step's barriers, and all read them after its last.
  struct alignas(kCacheLine) {
    Outcome outcome = Outcome::kFine;
    bool stop = false;
  } flags_;
};

}  // namespace fusemlp
