// Runs many training steps in one parallel region. Nothing is allocated in a step.
#include "engine/passes.hpp"
#include "parallel/tuner.hpp"

namespace fusemlp {
namespace {

// Marks the embedding tables, and the first weights that a sparse batch meets. After a LayerNorm,
// the batch has no zeros left.
void choose_rows(ModelSpec& model, const TrainerSpec& spec) {
  bool has_zeros = spec.takes_sparse;
  for (StageSpec& stage : model.stages) {
    for (Tensor& tensor : stage.tensors) {
      const bool has_rows = stage.kind == kinds::kCategoryEmbedding.name ||
                            (has_zeros && stage.kind == kinds::kAffine.name && tensor.is_weight);
      tensor.updates_sparsely = has_rows && !tensor.is_frozen &&
                            (!tensor.transposed || tensor.rows <= kMostTransposedUnits);
    }
    if (stage.kind == kinds::kAffine.name || stage.kind == kinds::kLayerNorm.name)
      has_zeros = false;
  }
}

ModelSpec as_trained(ModelSpec model, const TrainerSpec& spec) {
  if (spec.parameters != nullptr) model.parameters = spec.parameters;
  if (!spec.frozen.empty() && (spec.frozen.front() < 0 || spec.frozen.back() >= model.tensors)) {
    throw std::invalid_argument("A frozen tensor does not exist.");
  }
  bool learns = spec.gives_input_gradient;
  for (StageSpec& stage : model.stages) {
    for (Tensor& tensor : stage.tensors)
      tensor.is_frozen = std::ranges::binary_search(spec.frozen, tensor.number);
    learns = learns || stage.learns();
  }
  if (!learns) throw std::invalid_argument("Every parameter is frozen, so nothing can be trained.");
  if (spec.updates_sparsely) choose_rows(model, spec);
  return model;
}

template <class T>
class TypedTrainer : public Trainer {
 public:
  TypedTrainer(Model& model, const TrainerSpec& given)
      : Trainer(model, given),
        trained_(as_trained(model.spec, given)),
        passes_(trained_, spec),
        step_cycles_(passes_.step_cycles()) {}

  void configure(Optimization optimization) override { passes_.configure(std::move(optimization)); }

  std::pair<Index, Outcome> run(const Batches& batches) override {
    if ((batches.is_guarded || checks_rows()) && !seems_finite()) return {0, Outcome::kDiverged};
    const Threads threads = model.threads;
    list_strategies(threads);
    passes_.reserve(batches.inputs);
    passes_.copy_missed_updates();
    Index done = 0;
    Outcome outcome = Outcome::kFine;
    double now = seconds_now();
    const double deadline = now + batches.seconds;
    do {
      const Index first = done;
      const double start = now;
      const double until = std::min(deadline, now + tuner_.seconds_left());
      const Counters counters = this->counters();
      is_late_ = false;
      run_as(strategies_[tuner_.strategy()], threads, [&](const Plan& plan, Worker& worker) {
        const Step last = run_steps({batches, plan, first, counters}, until, worker);
        if (worker.index == 0) done = last.index;
      });
      if (passes_.optimization().optimizer) note_change();
      outcome = passes_.take_outcome();
      now = seconds_now();
      tuner_.report(now - start, batches.bounds[done] - batches.bounds[first]);
    } while (done < batches.steps && now < deadline && outcome == Outcome::kFine);
    const bool finite = ends_finite(batches.is_guarded);
    if (outcome == Outcome::kFine && !finite) outcome = Outcome::kDiverged;
    return {done, outcome};
  }

  Outcome forward(const Source& inputs, Index first_row, void* outputs) override {
    pass_.rows = 0;
    if (!seems_finite()) return Outcome::kDiverged;
    passes_.reserve(inputs);
    const Pass pass = passes_.pass({first_row, first_row + inputs.rows}, counters(), 1);
    Network<T>& network = passes_.network();
    std::atomic<bool> finite = true;
    run_part(step_cycles_ / 3, [&](const Plan& plan, Worker& worker) {
      const Range rows = worker.part_of({0, pass.rows});
      if (!network.forward(inputs, {}, pass, rows, plan, worker, passes_.workspace(worker)))
        finite = false;
      copy_out<T>(network.output().value, rows, trained_.outputs(), outputs);
    });
    if (!finite) return Outcome::kBadInput;
    pass_ = pass;
    return Outcome::kFine;
  }

  Outcome backward(const Source& output_gradient, bool adds, void* input_gradient) override {
    if (output_gradient.rows != pass_.rows)
      throw std::invalid_argument("No forward pass had so many rows.");
    Network<T>& network = passes_.network();
    if (!gather<T>(output_gradient, {}, {0, pass_.rows}, network.output().gradient))
      return Outcome::kBadInput;
    run_part(step_cycles_ / 3, [&](const Plan& plan, Worker& worker) {
      const Range rows = worker.part_of({0, pass_.rows});
      network.backward(pass_, rows, plan, worker, passes_.workspace(worker));
      worker.wait();
      network.update(pass_.rows, passes_.receiver(adds, worker), plan, worker,
                     passes_.workspace(worker));
      if (input_gradient != nullptr)
        copy_out<T>(network.input().gradient, rows, trained_.inputs, input_gradient);
    });
    pass_.rows = 0;
    return Outcome::kFine;
  }

  Outcome update(const StepSettings& settings, bool is_guarded) override {
    const double norm = passes_.stored().norm();
    if (!std::isfinite(norm) || !seems_finite()) return Outcome::kDiverged;
    if (is_guarded && norm > passes_.safe_gradient_norm(settings)) return Outcome::kRisky;
    Counters now = counters();
    passes_.copy_missed_updates();
    run_part(machine::kPlainVector * trained_.bytes() / vector_bytes(),
             [&](const Plan& /*plan*/, Worker& worker) {
               passes_.apply_stored(settings, now, worker);
               passes_.finish(now, worker);
             });
    count_step(now, true);
    note_change();
    return ends_finite(is_guarded) ? Outcome::kFine : Outcome::kDiverged;
  }

  [[nodiscard]] const std::vector<Strategy>& strategies() const override { return strategies_; }
  [[nodiscard]] Index strategy_changes() const override { return tuner_.changes(); }

 private:
  // A scan costs up to a fifth of a small step.
  static constexpr Index kCallsBetweenScans = 32;

  [[nodiscard]] Counters counters() const {
    const auto& optimizer = passes_.optimization().optimizer;
    return optimizer ? *optimizer->counters : Counters{};
  }

  void count_step(Counters& counters, bool publishes) const {
    const Optimization& optimization = passes_.optimization();
    if (!optimization.optimizer) return;
    ++counters.steps;
    ++counters.updates;
    if (optimization.average.values != nullptr) ++counters.blends;
    if (!publishes) return;
    *optimization.optimizer->counters = counters;
    for (const Index tensor : spec.frozen) ++optimization.optimizer->missed[tensor];
  }

  // Lists the ways to run a step, with the likeliest first.
  void list_strategies(const Threads& threads) {
    const Index team = threads.for_work(step_cycles_, machine::kStepCyclesPerThread);
    const ThreadPolicy policy = thread_policy;
    if (!strategies_.empty() && team == strategies_.front().team && policy == policy_) return;
    passes_.grow(team);
    std::vector<Strategy> strategies;
    const auto offer = [&](Index size, double row_penalty) {
      const Strategy strategy{size, passes_.plan(size, row_penalty)};
      if (std::ranges::find(strategies, strategy) == strategies.end())
        strategies.push_back(strategy);
    };
    offer(team, 1);
    if (policy != ThreadPolicy::kAll) {
      for (Index size = team / 2; size > 1; size /= 2) offer(size, 1);
      offer(1, 0);
      offer(team, 2);
      offer(team, 0.5);
    }
    tuner_ = Tuner(strategies.size(), policy == ThreadPolicy::kRotating);
    strategies_ = std::move(strategies);
    policy_ = policy;
  }

  // A plan holds only for the team that it was made for, and the runtime may grant fewer threads.
  template <class Body>
  static void run_as(const Strategy& strategy, const Threads& threads, const Body& body) {
    const Plan by_rows;
    run_team(strategy.team, threads, [&](Worker& worker) {
      body(worker.size == strategy.team ? strategy.plan : by_rows, worker);
    });
  }

  // Runs a part of a step on the likeliest strategy, or on one thread if that part is small.
  template <class Body>
  void run_part(Index cycles, const Body& body) {
    const Threads threads = model.threads;
    if (threads.for_work(cycles, machine::kCallCyclesPerThread) == 1)
      return run_as({}, threads, body);
    list_strategies(threads);
    run_as(strategies_.front(), threads, body);
  }

  // Returns the step after the last that ran.
  Step run_steps(Step step, double until, Worker& worker) {
    const Batches& batches = step.batches;
    const bool keeps_books = worker.index == worker.size - 1;
    const Index between_clocks = policy_ == ThreadPolicy::kRotating
                                     ? 1
                                     : ceil_div(machine::kCyclesBetweenClocks, step_cycles_ + 1000);
    for (Index to_clock = between_clocks;;) {
      passes_.differentiate(step, worker);
      worker.wait();
      if (passes_.has_failed()) break;
      Totals totals{};
      if (keeps_books) {
        totals = passes_.totals(step);
        if (batches.reports != nullptr)
          batches.reports[step.index] = {totals.cost, passes_.squares()};
        if (--to_clock == 0) {
          to_clock = between_clocks;
          if (seconds_now() >= until) is_late_ = true;
        }
      }
      if (!passes_.update(step, worker)) break;
      count_step(step.counters, keeps_books);
      if (keeps_books && batches.totals != nullptr) {
        batches.totals->cost += totals.cost;
        batches.totals->weight += totals.weight;
      }
      if (++step.index == batches.steps) break;
      worker.wait();
      if (is_late_) break;
    }
    return step;
  }

  // Skipped zeros can hide a broken weight from the cost. The slots after the first are checked
  // too: at infinity, Adam's second moment would stop its weight in silence.
  [[nodiscard]] bool is_finite() const {
    const auto& optimizer = passes_.optimization().optimizer;
    const Index size = trained_.size;
    return trained_.is_finite(trained_.parameters, size) &&
           (!optimizer || optimizer->slot_items <= size ||
            all_finite(static_cast<const T*>(optimizer->slots) + size,
                       optimizer->slot_items - size));
  }

  // Whether the steps check the rows that they write, so that only the rest needs a scan.
  [[nodiscard]] bool checks_rows() {
    return passes_.stored().has_rows() && spec.parameters == nullptr;
  }

  // After steps that check rows, on a model that was finite.
  bool has_stayed_finite() {
    const StoredGradient<T>& stored = passes_.stored();
    const auto& optimizer = passes_.optimization().optimizer;
    bool finite = !passes_.take_broken_row() &&
                  stored.is_finite_but_for_rows(static_cast<const T*>(trained_.parameters));
    for (Index at = trained_.size; optimizer && at < optimizer->slot_items; at += trained_.size) {
      finite =
          finite && stored.is_finite_but_for_rows(static_cast<const T*>(optimizer->slots) + at);
    }
    if (finite) model.note_finite(model.changes());
    return finite;
  }

  // Guarded steps cannot make a weight NaN or infinite. Those that check rows still tell the model
  // that it is finite.
  bool ends_finite(bool is_guarded) {
    return checks_rows() ? has_stayed_finite() || is_guarded : is_guarded || is_finite();
  }

  // Scans if something else has changed the model, and otherwise now and then.
  bool seems_finite() {
    const Index changes = model.changes();
    if (checks_rows()) {
      const bool finite = model.is_known_finite() || is_finite();
      if (finite) model.note_finite(changes);
      return finite;
    }
    if (changes == known_changes_ && --calls_to_scan_ > 0) return true;
    const bool finite = is_finite();
    known_changes_ = changes;
    calls_to_scan_ = finite ? kCallsBetweenScans : 0;
    return finite;
  }

  void note_change() {
    model.note_change();
    ++known_changes_;
  }

  ModelSpec trained_;
  Passes<T> passes_;
  Index step_cycles_;
  std::vector<Strategy> strategies_;
  Tuner tuner_;
  ThreadPolicy policy_ = ThreadPolicy::kTuned;
  Pass pass_;  // of the forward() that awaits its backward()
  Index known_changes_ = -1;
  Index calls_to_scan_ = 0;
  // One thread writes this between a step's barriers, and all read it after its last.
  alignas(kCacheLine) bool is_late_ = false;
};

}  // namespace

std::unique_ptr<Trainer> Trainer::make(Model& model, const TrainerSpec& spec) {
  if (model.spec.is_double) return std::make_unique<TypedTrainer<double>>(model, spec);
  return std::make_unique<TypedTrainer<float>>(model, spec);
}

}  // namespace fusemlp
