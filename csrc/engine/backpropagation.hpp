// The first half of a training step, which computes the gradient of a batch.
//
// First the threads divide the rows of the batch, for the forward and backward passes. Then they
// divide the weights: each sums its weights' gradient over the batch, and gives it to an updater.
//
// Where a batch is much larger than the weights, it is cheaper to exchange gradients than rows. The
// batch is then cut into shards, whose gradients are added in order. A shard that would take too
// much memory is cut into micro-batches. Every such cut depends on the sizes alone, and never on
// the team, so results are the same at any thread count.
#pragma once

#include <bit>

#include "base/random.hpp"
#include "engine/batch.hpp"
#include "engine/pipelined_pass.hpp"
#include "engine/step.hpp"
#include "engine/weight_update.hpp"

namespace fusemlp {

// Owns the buffers for a trainer's batches, and runs the forward and backward passes in them.
template <class T>
class Backpropagation {
 public:
  Backpropagation(const ModelSpec& model, const TrainerSpec& spec, WeightUpdate<T>& update)
      : model_(model),
        spec_(spec),
        update_(update),
        sparse_nodes_(spec.takes_sparse ? count_sparse_nodes(model) : 0),
        needs_whole_batch_(spec.cost.is_external() ||
                           std::ranges::any_of(model.stages, &StageSpec::couples_rows)),
        shards_(count_shards()),
        micro_batch_rows_(count_micro_batch_rows()),
        sums_shards_(shards_ > 1 || micro_batch_rows_ < spec.rows),
        shard_gradients_(sums_shards_ ? shards_ : 0, model.size),
        shard_totals_(shards_, 2) {
    for (const Tensor& tensor : tensors_of(model)) {
      if (tensor.updates_sparsely) sparse_units_ = std::max(sparse_units_, tensor.units());
    }
    if (sums_shards_ && update_.stored.has_sparse_tensors()) {
      touched_.resize(count_touched_words(model.size, model.tensors));
      sparse_sum_.emplace(model).store_in(shard_gradients_.data, touched_.data());
    }
    grow(1);
  }

  [[nodiscard]] Network<T>& network() { return batches_.front().network; }
  [[nodiscard]] Workspace<T>& workspace(Rank rank) { return scratches_[rank.index].workspace; }

  [[nodiscard]] Index step_cycles() const {
    return 3 * spec_.rows * batches_.front().network.row_cycles() +
           machine::kPlainVector * model_.bytes() / vector_bytes();
  }

  // Allocates the buffers for a team of this size.
  void grow(Index team) {
    while (std::ssize(batches_) < std::min(team, shards_)) {
      batches_.emplace_back(model_, micro_batch_rows_, spec_.cost.target_width,
                            spec_.gives_input_gradient, sparse_nodes_);
    }
    while (std::ssize(scratches_) < team)
      scratches_.emplace_back(network(), spec_.cost, model_.outputs(), spec_.rows);
    reserve_terms();
  }

  // Allocates enough for any batch of these inputs, so that a step allocates nothing.
  void reserve(const Source& inputs) {
    for (Batch<T>& batch : batches_) batch.network.reserve(inputs);
    most_terms_ = update_.stored.has_sparse_tensors() ? network().most_terms(inputs) : 0;
    reserve_terms();
  }

  Plan plan(Index team, double row_penalty, bool may_halve) {
    if (!sums_shards_) return network().plan(spec_.rows, team, row_penalty, may_halve);
    // A thread reads its part of each other shard's gradient, and then the others' parts of the
    // weights.
    return {{}, {}, {}, (shards_ + team) * model_.bytes() * (team - 1) / team / team};
  }

  Plan pipeline(Index slices, bool may_split) {
    if (needs_whole_batch_ || sums_shards_ || model_.taylor.size() > 1 ||
        (slices > 1 && spec_.rows < 2 * kSampledRows))
      return {};
    return PipelinedPass<T>::plan(network(), model_.tensors, spec_.rows, slices, may_split);
  }

  // Describes a pass over some rows of a batch, with the dropout of the step that has these
  // counters.
  [[nodiscard]] Pass pass(Range rows, const Counters& counters, double dropout_factor) const {
    const auto& optimizer = update_.optimization.optimizer;
    return {.rows = rows.size(),
            .first_row = rows.begin,
            .is_training = optimizer.has_value(),
            .dropout_key = optimizer ? draw(optimizer->dropout_seed, counters.steps) : 0,
            .dropout_factor = dropout_factor,
            .share_moments = update_.optimization.share_moments ? &share_moments_ : nullptr};
  }

  // Runs the forward and backward passes. `failures` then tells every thread whether they went
  // wrong.
  void differentiate(const Step& step, Worker& worker) {
    if (step.plan.is_pipeline()) return run_pipeline(step, worker);
    sums_shards_ ? propagate_shards(step, worker)
                 : propagate(step, batches_.front(), {0, step.rows()}, worker, worker);
    worker.wait();
  }

  // Sums the step's costs and sample weights. One thread calls it, after differentiate().
  [[nodiscard]] Totals totals(const Step& step) const {
    if (!sums_shards_) return totals_of(step, batches_.front(), step.rows());
    return {sum_terms<double>(shards_, [&](Index shard) { return *shard_totals_.at(shard, 0); }),
            sum_terms<double>(shards_, [&](Index shard) { return *shard_totals_.at(shard, 1); })};
  }

  // Gives the gradient that differentiate() found to an updater.
  void send_gradient(const Step& step, const Updater<T>& updater, Worker& worker) {
    if (sparse_sum_)
      return sparse_sum_->apply(1, updater, nullptr, worker, workspace(worker).terms);
    if (sums_shards_) return update_.passes.apply(shard_gradients_, shards_, 1, updater, worker);
    if (step.plan.is_pipeline())
      return pipelined(step, worker)
          .update(step.rows(), updater, updates_tail_early(step), update_.is_one_pass());
    network().update(step.rows(), updater, step.plan, worker, workspace(worker));
  }

  Failures failures;

 private:
  // Shards are cut at multiples of the rows of the tallest tile.
  static constexpr Index kShardAlignment = 8;

  void reserve_terms() {
    for (ThreadScratch<T>& scratch : scratches_)
      scratch.workspace.terms.reserve(most_terms_, sparse_units_);
  }

  // A batch is cut into two shards, or into more of at least 256 rows each, as long as their
  // gradients are far smaller than the batch's nodes.
  [[nodiscard]] Index count_shards() const {
    constexpr Index kMostShards = 16;
    const Index rows = spec_.rows;
    if (needs_whole_batch_ || rows < 32 || update_.stored.has_sparse_tensors() ||
        model_.bytes() > machine::kMostShardedModel)
      return 1;
    Index batch_items = rows * model_.inputs;
    for (const StageSpec& stage : model_.stages)
      batch_items += 2 * rows * stage.width * model_.taylor.size();
    Index shards = std::clamp<Index>(rows / 256, 2, kMostShards);
    shards = static_cast<Index>(std::bit_floor<std::size_t>(shards));
    while (shards > 1 && 2 * shards * model_.size > batch_items) shards /= 2;
    return shards;
  }

  // Returns the most rows that go through the network at once. Very wide sparse rows that a first
  // layer makes dense go a few at a time, unless the whole batch is needed at once.
  [[nodiscard]] Index count_micro_batch_rows() const {
    if (shards_ > 1)
      return ceil_div(ceil_div(spec_.rows, kShardAlignment), shards_) * kShardAlignment;
    if (!spec_.takes_sparse || sparse_nodes_ > 0 || needs_whole_batch_) return spec_.rows;
    return std::min(spec_.rows, rows_within_budget(model_, 0));
  }

  // Some rows of a step, as they go through a batch's buffers.
  struct Flow {
    Batch<T>& batch;
    Pass pass;
    Selection selection;
  };

  [[nodiscard]] Flow flow(const Step& step, Batch<T>& batch, Range of_step) const {
    return {batch,
            pass(of_step, step.counters, step.settings().dropout_factor),
            {step.batches.order, step.batches.bounds[step.index] + of_step.begin}};
  }

  // Runs the forward pass, the cost and the backward pass on this thread's share of some rows of
  // the step.
  void propagate(const Step& step, Batch<T>& batch, Range of_step, Rank rank, Worker& worker) {
    Flow flow = this->flow(step, batch, of_step);
    flow.pass.is_shared = worker.size > shards_;
    const Range rows = rank.part_of({0, flow.pass.rows});
    gather_targets(step, flow, rows);
    if (!batch.network.forward(step.batches.inputs, flow.selection, flow.pass, rows, step.plan,
                               worker, workspace(worker)))
      failures.bad_input = true;
    if (!apply_cost(step, flow, rows, worker)) return;
    batch.network.backward(flow.pass, rows, step.plan, worker, workspace(worker));
    if (!step.batches.is_guarded) return;
    // Under a plan, other threads have written parts of these rows.
    if (!step.plan.empty()) worker.wait();
    guard(step, batch.network.gradient_bound(rows, step.plan, 0), rows.size(), step.rows());
  }

  void propagate_shards(const Step& step, Worker& worker) {
    // The team splits into groups. Each group has its own buffers, and takes its shards through
    // them one after another.
    const Index groups = std::min(worker.size, shards_);
    const Index group = worker.index * groups / worker.size;
    const Index first_thread = ceil_div(group * worker.size, groups);
    const Rank rank{worker.index - first_thread,
                    ceil_div((group + 1) * worker.size, groups) - first_thread};
    const Range shards =
        worker.size < shards_ ? worker.part_of({0, shards_}) : Range{group, group + 1};
    Batch<T>& batch = batches_[group];
    for (Index shard = shards.begin; shard < shards.end; ++shard) {
      const Range rows = Range{0, step.rows()}.part(shard, shards_, kShardAlignment);
      for (Index first = rows.begin; first == rows.begin || first < rows.end;
           first += micro_batch_rows_) {
        const Range micro_batch = rows.block(first, micro_batch_rows_);
        const bool adds = first > rows.begin;
        if (adds) worker.wait();
        propagate(step, batch, micro_batch, rank, worker);
        if (worker.size > shards_) worker.wait();
        const Updater<T> sums = sparse_sum_ ? sparse_sum_->accumulator(adds, rank)
                                            : Updater<T>(shard_gradients_.at(shard), adds);
        batch.network.update(micro_batch.size(), sums, {}, rank, workspace(worker));
        if (rank.index > 0) continue;
        const Totals totals = totals_of(step, batch, micro_batch.size());
        *shard_totals_.at(shard, 0) = totals.cost + (adds ? *shard_totals_.at(shard, 0) : 0);
        *shard_totals_.at(shard, 1) = totals.weight + (adds ? *shard_totals_.at(shard, 1) : 0);
      }
    }
  }

  PipelinedPass<T> pipelined(const Step& step, Worker& worker) {
    return {network(), step.plan.pipeline, worker, workspace(worker)};
  }

  // Once every row has passed its cost, only the guard can still refuse a step.
  [[nodiscard]] bool updates_tail_early(const Step& step) const {
    return !step.batches.is_guarded && update_.has_optimizer() && !update_.stored.exists() &&
           !update_.optimization.defers_update;
  }

  // Does this thread's tasks of a pipeline.
  void run_pipeline(const Step& step, Worker& worker) {
    const Flow flow = this->flow(step, batches_.front(), {0, step.rows()});
    PipelinedPass<T> pass = pipelined(step, worker);
    const auto gather_inputs = [&](Range rows) {
      if (!network().gather_rows(step.batches.inputs, flow.selection, rows))
        failures.bad_input = true;
    };
    const auto cost = [&](Range rows) {
      gather_targets(step, flow, rows);
      apply_cost(step, flow, rows, worker);
    };
    pass.propagate(flow.pass, moves_made_, gather_inputs, cost, [&] {
      if (updates_tail_early(step) && !failures.any())
        pass.update_tail(step.rows(), update_.updater(step.settings(), step.counters));
    });
    // All the slices have passed their costs by now, so only the guard needs a barrier.
    if (!step.batches.is_guarded) return;
    worker.wait();
    guard(step, network().gradient_bound({0, step.rows()}, step.plan, worker.index), 1, 2);
    worker.wait();
  }

  [[nodiscard]] bool targets_are_gradient() const {
    return spec_.cost.is_external() && !update_.optimization.cost;
  }

  void gather_targets(const Step& step, const Flow& flow, Range rows) const {
    Batch<T>& batch = flow.batch;
    gather<T>(step.batches.targets, flow.selection, rows,
              targets_are_gradient() ? batch.network.output().gradient : batch.targets);
    const T* weights = static_cast<const T*>(step.batches.weights);
    for (Index row = rows.begin; row < rows.end; ++row) {
      batch.weights.data[row] = weights != nullptr ? weights[flow.selection[row]] : 1;
    }
  }

  // Computes the rows' costs and their gradient. Returns false if the caller's cost threw.
  bool apply_cost(const Step& step, const Flow& flow, Range rows, Worker& worker) {
    const HeadBatch<T> head =
        flow.batch.for_head(flow.batch.network.output().gradient, step.settings().gradient_scale);
    if (update_.optimization.cost) {
      const auto erased = [](Matrix<T> matrix) { return Matrix<void>{matrix.data, matrix.stride}; };
      const CostCall call{flow.pass.rows, erased(head.outputs), erased(head.targets),
                          head.weights,   head.gradient_scale,  erased(head.results),
                          head.costs};
      const auto cost = [&] {
        if (!failures.bad_input) update_.optimization.cost(call);
      };
      if (!failures.run_callback(cost, worker)) return false;
    } else if (!targets_are_gradient()) {
      scratches_[worker.index].head.cost(head, rows);
    }
    const auto cost_of = [&](Index i) { return head.costs[rows.begin + i]; };
    if (!std::isfinite(sum_terms<double>(rows.size(), cost_of))) failures.diverged = true;
    return true;
  }

  // A thread's part of the gradient may take its share of the safe norm. A NaN fails the
  // comparison.
  void guard(const Step& step, double bound, Index share, Index whole) {
    const bool is_safe = bound * static_cast<double>(whole) <=
                         update_.safe_gradient_norm(step.settings()) * static_cast<double>(share);
    if (!is_safe) failures.risky = true;
  }

  static Totals totals_of(const Step& step, const Batch<T>& batch, Index rows) {
    const auto sum = [rows](const T* items) {
      return sum_terms<double>(rows, [=](Index row) { return items[row]; });
    };
    return {sum(batch.costs.data),
            step.batches.weights != nullptr ? sum(batch.weights.data) : static_cast<double>(rows)};
  }

  const ModelSpec& model_;
  const TrainerSpec& spec_;
  WeightUpdate<T>& update_;
  std::size_t sparse_nodes_;
  // These two are the most units, and the most terms in a batch, of a tensor that updates sparsely.
  Index sparse_units_ = 0;
  Index most_terms_ = 0;
  // A cost that the caller computes, or a stage that couples rows, takes all the rows at once.
  bool needs_whole_batch_;
  Index shared_rows_ = 0;
  const MomentSharing share_moments_ = [this](const Moments& moments, Worker& worker) {
    const auto share = [&] {
      if (!failures.error) shared_rows_ = update_.optimization.share_moments(moments);
    };
    failures.run_callback(share, worker);
    return shared_rows_;
  };
  Index shards_;
  Index micro_batch_rows_;
  bool sums_shards_;
  Buffer<T> shard_gradients_;
  // Each shard has a row, with the sum of its costs and the sum of its sample weights.
  Buffer<double> shard_totals_;
  // With sparse updates, micro-batches add up their gradient here, and note what they touch.
  std::optional<StoredGradient<T>> sparse_sum_;
  std::vector<Mask> touched_;
  std::deque<Batch<T>> batches_;
  std::deque<ThreadScratch<T>> scratches_;
  // These count the moves of each slice of a pipeline, and are 0 between steps.
  std::array<Counter, 2> moves_made_;
};

}  // namespace fusemlp
