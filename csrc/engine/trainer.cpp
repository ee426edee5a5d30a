// Runs many training steps in one parallel region. Nothing is allocated in a step.
#include "engine/backpropagation.hpp"
#include "engine/blocked_pass.hpp"
#include "engine/derivatives.hpp"
#include "parallel/shares.hpp"
#include "parallel/tuner.hpp"

namespace fusemlp {
namespace {

// Chooses the tensors that update sparsely: the embedding tables, and the first weights that a
// sparse batch meets. After a normalisation, the batch counts as dense.
void choose_sparse_tensors(ModelSpec& model, const TrainerSpec& spec) {
  bool has_zeros = spec.takes_sparse;
  for (StageSpec& stage : model.stages) {
    for (Tensor& tensor : stage.tensors) {
      const bool is_sparse = stage.kind == kinds::kCategoryEmbedding.name ||
                             (has_zeros && stage.kind == kinds::kAffine.name && tensor.is_weight);
      tensor.updates_sparsely = is_sparse && !tensor.is_frozen &&
                                (!tensor.transposed || tensor.rows <= kMostTransposedUnits);
    }
    if (stage.kind == kinds::kAffine.name || stage.kind.ends_with("_norm")) has_zeros = false;
  }
}

// Returns the model's description with a trainer's parameters, frozen tensors and sparse updates.
ModelSpec as_trained(ModelSpec model, const TrainerSpec& spec) {
  if (spec.parameters != nullptr) model.parameters = spec.parameters;
  if (!spec.frozen.empty() && (spec.frozen.front() < 0 || spec.frozen.back() >= model.tensors)) {
    throw std::invalid_argument("A frozen tensor does not exist.");
  }
  bool learns = spec.gives_input_gradient;
  for (StageSpec& stage : model.stages) {
    for (Tensor& tensor : stage.tensors) {
      tensor.is_frozen = std::ranges::binary_search(spec.frozen, tensor.number);
      if (!spec.rate_factors.empty()) tensor.decay_factor = spec.rate_factors.at(tensor.number);
      tensor.rate_factor *= tensor.decay_factor;
    }
    learns = learns || stage.learns();
    stage.may_round = spec.rounds && !model.is_double;
  }
  if (!learns) throw std::invalid_argument("Every parameter is frozen, so nothing can be trained.");
  if (spec.updates_sparsely) choose_sparse_tensors(model, spec);
  return differentiated(std::move(model), spec.cost.derivatives);
}

// The Trainer for a model whose parameters have the type T.
template <class T>
class TypedTrainer : public Trainer {
 public:
  TypedTrainer(Model& model, const TrainerSpec& given)
      : Trainer(model, given),
        trained_(as_trained(model.spec, given)),
        update_(trained_),
        whole_(without_blocks(trained_, spec)),
        backprop_(trained_, whole_, update_),
        step_cycles_(backprop_.step_cycles()) {
    if (whole_.rows < spec.rows) blocks_.emplace(trained_, spec.rows, spec.gives_input_gradient);
  }

  void configure(Optimization optimization) override { update_.configure(std::move(optimization)); }

  std::pair<Index, Outcome> run(const Batches& batches) override {
    // Guarded and sparse steps do not scan all the weights afterwards, so these must be finite now.
    if ((batches.is_guarded || update_.stored.has_sparse_tensors()) && !starts_finite())
      return {0, Outcome::kDiverged};
    if (blocks_) throw std::invalid_argument("This trainer takes its steps in parts.");
    const Threads threads = model.threads;
    list_strategies(threads);
    backprop_.reserve(batches.inputs);
    update_.copy_missed_updates();
    Index done = 0;
    double now = seconds_now();
    const double deadline = now + batches.seconds;
    do {
      const Index first = done;
      const double start = now;
      const Strategy& strategy = chosen_strategy();
      const double until =
          forced_strategy < 0 ? std::min(deadline, now + tuner_.seconds_left()) : deadline;
      const Counters counters = this->counters();
      // A thread's speed shows only where all threads do the same kind of work.
      const bool measures = strategies_.back().follows_speeds &&
                            strategy.team == strategies_.back().team &&
                            !strategy.plan.is_pipeline();
      is_out_of_time_ = false;
      run_as(strategy, threads, [&](const Plan& plan, Worker& worker) {
        double waited = 0;
        if (measures) worker.waited_seconds = &waited;
        const double began = measures ? seconds_now() : 0;
        const Step last = run_steps({batches, plan, first, counters}, until, worker);
        if (worker.index == 0) done = last.index;
        if (measures)
          shares_.report(worker, batches.bounds[last.index] - batches.bounds[first],
                         seconds_now() - began - waited);
      });
      now = seconds_now();
      if (measures) shares_.update(now - start);
      tuner_.report(now - start, batches.bounds[done] - batches.bounds[first]);
    } while (done < batches.steps && now < deadline && !backprop_.failures.any());
    const bool finite = update_.optimization.defers_update || check_updates(batches.is_guarded);
    const Outcome outcome = backprop_.failures.take_outcome();
    return {done, outcome == Outcome::kFine && !finite ? Outcome::kDiverged : outcome};
  }

  Outcome forward(const Source& inputs, Index first_row, double dropout_factor,
                  void* outputs) override {
    pass_.rows = 0;
    if (!starts_finite()) return Outcome::kDiverged;
    // The tuner hears of a step only when the next begins, so that all its parts have one plan.
    if (parts_seconds_ > 0) tuner_.report(std::exchange(parts_seconds_, 0), parts_rows_);
    parts_rows_ = inputs.rows;
    backprop_.reserve(inputs);
    const Pass pass =
        backprop_.pass({first_row, first_row + inputs.rows}, counters(), dropout_factor);
    const bool finite = blocks_ ? blocks_->forward(inputs, pass, outputs, model.threads)
                                : forward_whole(inputs, pass, outputs);
    if (!finite) backprop_.failures.bad_input = true;
    if (backprop_.failures.any()) return backprop_.failures.take_outcome();
    pass_ = pass;
    return Outcome::kFine;
  }

  Outcome backward(const Source& output_gradient, bool adds, void* input_gradient) override {
    if (output_gradient.rows != pass_.rows)
      throw std::invalid_argument("No forward pass had so many rows.");
    const auto sums = [&](Rank rank) { return update_.stored.accumulator(adds, rank); };
    if (!(blocks_ ? blocks_->backward(output_gradient, pass_, input_gradient, update_.passes, sums,
                                      model.threads)
                  : backward_whole(output_gradient, adds, input_gradient)))
      return Outcome::kBadInput;
    pass_.rows = 0;
    return Outcome::kFine;
  }

  std::pair<double, double> measure_gradient(const StepSettings& settings) override {
    Worker alone;
    return {starts_finite() ? update_.stored.norm(alone) : std::numeric_limits<double>::quiet_NaN(),
            update_.safe_gradient_norm(settings)};
  }

  Outcome update(const StepSettings& settings, double factor, bool is_guarded) override {
    Counters now = counters();
    update_.copy_missed_updates();
    run_part(machine::kPlainVector * trained_.bytes() / vector_bytes(), [&](const Plan& /*plan*/,
                                                                            Worker& worker) {
      update_.apply_stored(settings, factor, now, worker, backprop_.workspace(worker).terms);
    });
    count_step(now, true);
    return check_updates(is_guarded) ? Outcome::kFine : Outcome::kDiverged;
  }

  [[nodiscard]] Index outputs() const override { return trained_.outputs(); }
  [[nodiscard]] const std::vector<Strategy>& strategies() const override { return strategies_; }
  [[nodiscard]] Index strategy_changes() const override { return tuner_.changes(); }

 private:
  // Returns the spec for the buffers of a whole batch, which are not needed if it goes in blocks.
  static TrainerSpec without_blocks(const ModelSpec& model, TrainerSpec spec) {
    if (spec.cost.is_external() && BlockedPass<T>::suits(model, spec.rows)) spec.rows = 1;
    return spec;
  }

  // This and the next return whether what they were given was finite.
  bool forward_whole(const Source& inputs, const Pass& pass, void* outputs) {
    Network<T>& network = backprop_.network();
    std::atomic<bool> finite = true;
    run_part(step_cycles_ / 3, [&](const Plan& plan, Worker& worker) {
      const Range rows = worker.part_of({0, pass.rows});
      if (!network.forward(inputs, {}, pass, rows, plan, worker, backprop_.workspace(worker)))
        finite = false;
      copy_out<T>(network.output().value, rows, trained_.outputs(), outputs);
    });
    return finite;
  }

  bool backward_whole(const Source& output_gradient, bool adds, void* input_gradient) {
    Network<T>& network = backprop_.network();
    if (!gather<T>(output_gradient, {}, {0, pass_.rows}, network.output().gradient)) return false;
    run_part(step_cycles_ / 3, [&](const Plan& plan, Worker& worker) {
      const Range rows = worker.part_of({0, pass_.rows});
      network.backward(pass_, rows, plan, worker, backprop_.workspace(worker));
      worker.wait();
      network.update(pass_.rows, update_.stored.accumulator(adds, worker), plan, worker,
                     backprop_.workspace(worker));
      if (input_gradient != nullptr)
        copy_out<T>(network.input().gradient, rows, trained_.inputs, input_gradient);
    });
    return true;
  }

  [[nodiscard]] Counters counters() const {
    const auto& optimizer = update_.optimization.optimizer;
    return optimizer ? *optimizer->counters : Counters{};
  }

  // Advances a thread's copy of the counters. One thread also `publishes` them to Python's.
  void count_step(Counters& counters, bool publishes) const {
    const Optimization& optimization = update_.optimization;
    if (!optimization.optimizer) return;
    ++counters.steps;
    ++counters.updates;
    if (optimization.average.values != nullptr) ++counters.averaged;
    if (!publishes) return;
    *optimization.optimizer->counters = counters;
    for (const Index tensor : spec.frozen) ++optimization.optimizer->missed[tensor];
  }

  // Lists the strategies for the tuner to try, with the one that is expected to be fastest first.
  void list_strategies(const Threads& threads) {
    const Index team = threads.for_work(step_cycles_, machine::kStepCyclesPerThread);
    const ThreadPolicy policy = thread_policy;
    if (!strategies_.empty() && team == strategies_.front().team && policy == policy_) return;
    backprop_.grow(team);
    update_.reserve(team);
    std::vector<Strategy> strategies;
    const auto add = [&](const Strategy& strategy) {
      if (std::ranges::find(strategies, strategy) == strategies.end())
        strategies.push_back(strategy);
    };
    const auto add_plan = [&](Index size, double row_penalty) {
      add({size, backprop_.plan(size, row_penalty, true)});
    };
    add_plan(team, 1);
    if (policy != ThreadPolicy::kAll && team > 1) {
      for (const auto& [slices, may_split] : {std::pair{2, true}, {2, false}, {1, false}}) {
        Plan plan = backprop_.pipeline(slices, may_split);
        if (plan.is_pipeline()) add({2, std::move(plan)});
      }
      // An odd team has few divisors.
      if (team % 2 != 0) add_plan(team - 1, 1);
      for (Index size = team / 2; size > 0; size /= 2) add_plan(size, 1);
      add_plan(team, 2);
      add_plan(team, 0.5);
      // The halves of the inputs are equal, whatever the speeds of their threads.
      if (policy != ThreadPolicy::kTuned || step_cycles_ > team * machine::kCyclesToMeasureSpeed)
        add({team, backprop_.plan(team, 1, team > 2), true});
    }
    shares_ = Shares(team);
    tuner_ = Tuner(strategies.size(), policy == ThreadPolicy::kRotating,
                   step_cycles_ > team * machine::kLongStep);
    strategies_ = std::move(strategies);
    policy_ = policy;
  }

  [[nodiscard]] const Strategy& chosen_strategy() const {
    const Index forced = std::min<Index>(forced_strategy, std::ssize(strategies_) - 1);
    return strategies_[forced < 0 ? tuner_.strategy() : forced];
  }

  // A plan holds only for the team that it was made for, and the runtime may grant fewer threads.
  template <class Body>
  void run_as(const Strategy& strategy, const Threads& threads, const Body& body) const {
    const Plan by_rows;
    run_team(strategy.team, threads, [&](Worker& worker) {
      if (worker.size != strategy.team) return body(by_rows, worker);
      if (strategy.follows_speeds) worker.edges = shares_.edges();
      if (strategy.plan.is_pipeline()) worker.tensor_owners = strategy.plan.tensor_owners.data();
      body(strategy.plan, worker);
    });
  }

  // Runs a part of a step with the tuner's strategy, or on one thread if that part is small.
  template <class Body>
  void run_part(Index cycles, const Body& body) {
    const Threads threads = model.threads;
    if (threads.for_work(cycles, machine::kCallCyclesPerThread) == 1)
      return run_as({}, threads, body);
    list_strategies(threads);
    const double start = seconds_now();
    run_as(chosen_strategy(), threads, body);
    parts_seconds_ += seconds_now() - start;
  }

  // Takes steps until the batches end, one fails, or the clock reaches `until`. Returns the first
  // step that was not taken.
  Step run_steps(Step step, double until, Worker& worker) {
    const Batches& batches = step.batches;
    const bool reports_squares = update_.optimization.reports_squares;
    // The last thread writes the reports and the counters, and watches the clock.
    const bool is_reporter = worker.index == worker.size - 1;
    const Index between_clocks = policy_ == ThreadPolicy::kRotating
                                     ? 1
                                     : ceil_div(machine::kCyclesBetweenClocks, step_cycles_ + 1000);
    for (Index to_clock = between_clocks;;) {
      if (reports_squares) update_.passes.measure(update_.parameters(), true, worker);
      backprop_.differentiate(step, worker);
      if (backprop_.failures.any()) break;
      Totals totals{};
      if (is_reporter) {
        totals = backprop_.totals(step);
        if (batches.reports != nullptr)
          batches.reports[step.index] = {totals.cost,
                                         reports_squares ? update_.passes.squares() : 0};
        if (--to_clock == 0) {
          to_clock = between_clocks;
          if (seconds_now() >= until) is_out_of_time_ = true;
        }
      }
      if (!update_weights(step, worker)) break;
      if (!update_.optimization.defers_update) count_step(step.counters, is_reporter);
      if (is_reporter && batches.totals != nullptr) {
        batches.totals->cost += totals.cost;
        batches.totals->weight += totals.weight;
      }
      if (++step.index == batches.steps) break;
      worker.wait();
      if (is_out_of_time_) break;
    }
    return step;
  }

  // Updates the weights, or only adds to the stored gradient if there is no optimizer. Returns
  // false, with no weight changed, if the callback that shares the gradient threw.
  bool update_weights(const Step& step, Worker& worker) {
    StoredGradient<T>& stored = update_.stored;
    if (stored.exists())
      backprop_.send_gradient(step, stored.accumulator(!update_.has_optimizer(), worker), worker);
    if (!update_.has_optimizer() || update_.optimization.defers_update) return true;
    if (!stored.exists()) {
      backprop_.send_gradient(step, update_.updater(step.settings(), step.counters), worker);
      update_.finish(step.counters, worker);
      return true;
    }
    if (const auto& share = update_.optimization.share_gradient) {
      if (!backprop_.failures.run_callback(share, worker)) return false;
      stored.find_touched(worker);
    }
    worker.wait();
    update_.apply_stored(step.settings(), update_.own_clip_factor(worker), step.counters, worker,
                         backprop_.workspace(worker).terms);
    return true;
  }

  bool starts_finite() {
    const auto& optimizer = update_.optimization.optimizer;
    return model.has_finite_weights(calls_between_scans_) &&
           (!optimizer || model.has_finite_slots(optimizer->slots, optimizer->slot_items));
  }

  // Ends a call that may have updated the weights, and returns false if it diverged. A guarded call
  // cannot have caused what it finds, so it leaves that for the next call to refuse.
  bool check_updates(bool is_guarded) {
    if (update_.wrote_only_finite(is_guarded, model.threads)) return true;
    model.note_change();
    return is_guarded;
  }

  ModelSpec trained_;
  WeightUpdate<T> update_;
  TrainerSpec whole_;
  Backpropagation<T> backprop_;
  std::optional<BlockedPass<T>> blocks_;
  Index step_cycles_;
  // While the user holds a view of the weights, they are scanned again after this many calls. A
  // scan costs up to a fifth of a small dense step, and far more than a sparse one.
  Index calls_between_scans_ =
      31 + (update_.stored.has_sparse_tensors() ? trained_.bytes() / 256 : 0);
  std::vector<Strategy> strategies_;
  Tuner tuner_;
  Shares shares_;
  ThreadPolicy policy_ = ThreadPolicy::kTuned;
  // This describes the last forward(), until its backward() has run.
  Pass pass_;
  // These are the rows of the last forward(), and the time that the tuner has yet to hear of.
  Index parts_rows_ = 0;
  double parts_seconds_ = 0;
  // One thread writes this between a step's barriers, and all read it after its last.
  alignas(kCacheLine) bool is_out_of_time_ = false;
};

}  // namespace

std::unique_ptr<Trainer> Trainer::make(Model& model, const TrainerSpec& spec) {
  if (model.spec.is_double) return std::make_unique<TypedTrainer<double>>(model, spec);
  return std::make_unique<TypedTrainer<float>>(model, spec);
}

}  // namespace fusemlp
