// The passes of a training step, and the buffers in which a team of threads runs them.
//
// First the threads share the rows of the batch, for the forward and backward passes. Then they
// share the weights: each sums its gradients over the whole batch and applies them at once.
//
// Where a batch is much larger than the weights, it is cheaper to exchange gradients than rows. The
// batch is then cut into shards, whose gradients are added in order. Every such cut depends on the
// sizes alone, and never on the team, so results are the same at any thread count.
#pragma once

#include <exception>

#include "engine/batch.hpp"
#include "engine/job.hpp"
#include "engine/sweeps.hpp"

namespace fusemlp {

template <class T>
class Crew {
 public:
  using Plan = typename Network<T>::Plan;

  // One step, as each worker sees it.
  struct Task {
    const Job<T>& job;
    const Method<T>& method;
    const Plan* plan;  // null if every pass is cut by rows
    Index index;
    Counters counters;

    [[nodiscard]] Index rows() const { return job.bounds[index + 1] - job.bounds[index]; }
  };

  Crew(const Model<T>& model, const CostSpec& cost, Index rows, bool sparse_input)
      : model_(model),
        cost_(cost),
        rows_(rows),
        sparse_(sparse_input),
        sweeps_(model),
        shards_(count_shards()),
        shard_gradients_(shards_ > 1 ? shards_ : 0, model.size),
        shard_costs_(shards_, 1) {
    grow(1);
  }

  [[nodiscard]] Index step_cycles() const {
    return 3 * rows_ * batches_.front().network.row_cycles() + 4 * model_.size / kLanes<T>;
  }

  void grow(Index team) {
    while (std::ssize(batches_) < std::min(team, shards_)) {
      const Index rows = shards_ == 1 ? rows_ : ceil_div(ceil_div(rows_, kGrain), shards_) * kGrain;
      batches_.emplace_back(model_, rows, cost_.target_width, Backward::kParameters, sparse_);
    }
    while (std::ssize(hands_) < team) {
      hands_.emplace_back(batches_.front().network, cost_, model_.outputs(), rows_);
    }
  }

  // A plan for a team that the crew has grown to, or none if it would cut by rows alone.
  std::optional<Plan> plan(Index team, double eagerness) {
    const Network<T>& network = batches_.front().network;
    Plan plan = network.plan(rows_, team, shards_ > 1 ? 0 : eagerness);
    if (std::ranges::all_of(plan, &Cut::by_rows_alone)) return std::nullopt;
    for (Hand<T>& hand : hands_) network.equip(*hand.workspace, plan);
    return plan;
  }

  // All that comes before the update. Returns false if the user's cost threw.
  bool differentiate(const Task& task, Worker& worker) {
    if (task.method.reports_squares) sweeps_.square(model_.parameters, true, worker);
    if (shards_ == 1) return propagate(task, batches_.front(), {0, task.rows()}, worker, worker);
    // Each group of threads has a batch, and takes its shards through it one after another.
    const Index groups = std::min(worker.size, shards_);
    const Index group = worker.rank * groups / worker.size;
    const Index leader = ceil_div(group * worker.size, groups);
    const Member member{worker.rank - leader, ceil_div((group + 1) * worker.size, groups) - leader};
    const Range shards = Range{0, shards_}.part(group, groups);
    Batch<T>& batch = batches_[group];
    for (Index shard = shards.begin; shard < shards.end; ++shard) {
      const Range rows = Range{0, task.rows()}.part(shard, shards_, kGrain);
      propagate(task, batch, rows, member, worker);
      if (worker.size > shards_) worker.wait();
      batch.network.update({0, rows.size()}, {shard_gradients_.at(shard), false}, nullptr, member,
                           *hands_[worker.rank].workspace);
      if (member.rank == 0) *shard_costs_.at(shard) = sum_costs(batch, rows.size());
    }
    return true;
  }

  // For one worker to call, after the barrier that follows differentiate().
  [[nodiscard]] StepReport report(const Task& task) const {
    const auto of_shard = [&](Index shard) { return *shard_costs_.at(shard); };
    return {shards_ == 1 ? sum_costs(batches_.front(), task.rows())
                         : sum_terms<double>(shards_, of_shard),
            task.method.reports_squares ? sweeps_.total_squares() : 0};
  }

  // Returns false if sharing the gradient threw.
  bool update(const Task& task, Worker& worker) {
    const Method<T>& method = task.method;
    if (method.gradient != nullptr) hand_over(task, {method.gradient, !method.rule}, worker);
    if (!method.rule) return true;
    const Updater<T> updater(*method.rule, task.job.settings[task.index], task.counters.updates + 1,
                             model_.parameters, method.state, model_.size);
    if (method.gradient == nullptr) {
      hand_over(task, updater, worker);
    } else {
      if (method.share_gradient && !call_out(method.share_gradient, worker)) return false;
      worker.wait();
      sweeps_.apply({method.gradient, 0}, 1, clip_factor(method, worker), updater, worker);
    }
    if (method.max_norm > 0) {
      worker.wait();
      sweeps_.bound_norms(static_cast<T>(method.max_norm), worker);
    }
    if (method.average != nullptr) {
      worker.wait();
      const double decay = method.average_decay;
      const double share = (1 - decay) / bias_correction(decay, task.counters.blends + 1);
      sweeps_.blend(method.average, static_cast<T>(share), worker);
    }
    return true;
  }

  // These two report what has happened since they were last called.
  bool met_bad_input() { return bad_input_ && bad_input_.exchange(false); }
  void rethrow() {
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  static constexpr Index kGrain = 8;  // rows, of the tallest tile

  // Shards of at least 256 rows, or two, while their gradients are far smaller than the batch.
  [[nodiscard]] Index count_shards() const {
    constexpr Index kMostShards = 16;
    constexpr Index kMostBytes = Index{1} << 18U;
    const bool is_own_cost = cost_.name == Linear::name;
    if (is_own_cost || rows_ < 32 || model_.size * Index{sizeof(T)} > kMostBytes) return 1;
    Index batch_items = rows_ * model_.inputs;
    for (const StageSpec& stage : model_.stages) batch_items += 2 * rows_ * stage.width;
    Index shards = std::clamp<Index>(rows_ / 256, 2, kMostShards);
    shards = static_cast<Index>(std::bit_floor<std::size_t>(shards));
    while (shards > 1 && 2 * shards * model_.size > batch_items) shards /= 2;
    return shards;
  }

  // Forward, cost and backward, for this member's share of some rows of the step.
  bool propagate(const Task& task, Batch<T>& batch, Range of_step, Member member, Worker& worker) {
    const Job<T>& job = task.job;
    const Method<T>& method = task.method;
    const StepSettings& settings = job.settings[task.index];
    const Step step{.rows = of_step.size(),
                    .first_row = of_step.begin,
                    .drops = method.rule.has_value(),
                    .dropout_key = draw(method.dropout_seed, task.counters.steps),
                    .dropout_factor = settings.dropout_factor};
    const Selection selection{job.order, job.bounds[task.index] + of_step.begin};
    const Range rows = share_of(member, {0, step.rows}).rows;
    Network<T>& network = batch.network;
    Hand<T>& hand = hands_[worker.rank];

    gather<T>(job.targets, selection, rows, batch.targets);
    for (Index row = rows.begin; row < rows.end; ++row) {
      batch.weights[row] = job.weights != nullptr ? job.weights[selection[row]] : 1;
    }
    if (!network.forward(job.inputs, selection, step, rows, task.plan, worker, *hand.workspace)) {
      bad_input_ = true;
    }
    const HeadBatch<T> head = batch.for_head(network.output().gradient, settings.gradient_scale);
    if (!method.own_cost) {
      hand.head.cost(head, rows);
    } else if (!call_out([&] { method.own_cost(head, step.rows); }, worker)) {
      return false;
    }
    network.backward(step, rows, task.plan, worker, *hand.workspace);
    return true;
  }

  static double sum_costs(const Batch<T>& batch, Index rows) {
    return sum_terms<double>(rows, [&](Index row) { return batch.costs[row]; });
  }

  // Gives the step's gradient to an updater.
  void hand_over(const Task& task, const Updater<T>& updater, Member member) {
    if (shards_ > 1) return sweeps_.apply(shard_gradients_, shards_, 1, updater, member);
    batches_.front().network.update({0, task.rows()}, updater, task.plan, member,
                                    *hands_[member.rank].workspace);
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
        if (!error_) sleep_until_exit();  // no C++ exception: the caller's runtime ends the thread
      }
    }
    worker.wait();
    return !error_;
  }

  const Model<T>& model_;
  CostSpec cost_;
  Index rows_;
  bool sparse_;
  Sweeps<T> sweeps_;
  Index shards_;
  Buffer<T> shard_gradients_;
  Buffer<double> shard_costs_;
  std::deque<Batch<T>> batches_;
  std::vector<Hand<T>> hands_;
  std::exception_ptr error_;
  std::atomic<bool> bad_input_ = false;
};

}  // namespace fusemlp
