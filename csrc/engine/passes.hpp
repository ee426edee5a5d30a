// The passes of a training step, and the buffers in which a team of threads runs them.
//
// First the threads share the rows of the batch, for the forward and backward passes. Then they
// share the weights: each sums its gradients over the whole batch and applies them at once.
//
// Where a batch is much larger than the weights, it is cheaper to exchange gradients than rows. The
// batch is then cut into shards, whose gradients are added in order. Every such cut depends on the
// sizes alone, and never on the team, so results are the same at any thread count.
#pragma once

#include <bit>
#include <cmath>
#include <exception>

#include "base/platform.hpp"
#include "base/random.hpp"
#include "base/sums.hpp"
#include "engine/batch.hpp"
#include "engine/gradient.hpp"

namespace fusemlp {

// One step, as each thread sees it.
struct Step {
  const Batches& batches;
  const Plan& plan;
  Index index;
  Counters counters;  // before this step

  [[nodiscard]] Index rows() const { return batches.bounds[index + 1] - batches.bounds[index]; }
  [[nodiscard]] const StepSettings& settings() const { return batches.settings[index]; }
};

template <class T>
class Passes {
 public:
  Passes(const ModelSpec& model, const TrainerSpec& spec)
      : model_(model),
        spec_(spec),
        sparse_nodes_(spec.takes_sparse ? count_sparse_nodes(model) : 0),
        first_weights_(
            std::ranges::find(model.stages, kinds::kAffine.name, &StageSpec::kind)->tensors.at(0)),
        sweeps_(tensors_of(model)),
        stored_(model),
        shards_(count_shards()),
        piece_rows_(count_piece_rows()),
        sums_shards_(shards_ > 1 || piece_rows_ < spec.rows),
        shard_gradients_(sums_shards_ ? shards_ : 0, model.size),
        shard_totals_(shards_, 2) {
    for (const Tensor& tensor : tensors_of(model)) {
      if (tensor.updates_sparsely) row_units_ = std::max(row_units_, tensor.units());
      if (!tensor.is_frozen) rate_factor_ = std::max(rate_factor_, tensor.rate_factor);
    }
    if (sums_shards_ && stored_.has_rows()) {
      piece_marks_.resize(count_marks(model.size, model.tensors));
      pieces_.emplace(model).store_in(shard_gradients_.data, piece_marks_.data());
    }
    grow(1);
  }

  void configure(Optimization optimization) {
    rule_.reset();
    matrix_rule_.reset();
    if (const auto& optimizer = optimization.optimizer) {
      const Rule<T> rule(optimizer->rule);
      if (optimizer->slot_items < rule.slots * model_.size ||
          (!rule.spec.matrices.empty() &&
           (optimization.gradient == nullptr || stored_.has_rows())) ||
          (stored_.has_rows() && optimizer->slot_items != rule.slots * model_.size)) {
        throw std::invalid_argument("The optimizer's state does not fit its rule.");
      }
      matrix_rule_ = MatrixRule<T>::make(rule.spec, tensors_of(model_),
                                         static_cast<T*>(optimizer->slots), optimizer->slot_items);
      if (matrix_rule_) matrix_rule_->make_room(std::ssize(scratches_));
      rule_ = rule;
    }
    stored_.configure(optimization);
    optimization_ = std::move(optimization);
  }

  [[nodiscard]] const Optimization& optimization() const { return optimization_; }
  [[nodiscard]] StoredGradient<T>& stored() { return stored_; }
  [[nodiscard]] Network<T>& network() { return batches_.front().network; }
  [[nodiscard]] Workspace<T>& workspace(Rank rank) { return scratches_[rank.index].workspace; }

  [[nodiscard]] Index step_cycles() const {
    return 3 * spec_.rows * batches_.front().network.row_cycles() +
           machine::kPlainVector * model_.bytes() / vector_bytes();
  }

  // Makes the buffers for a team.
  void grow(Index team) {
    while (std::ssize(batches_) < std::min(team, shards_)) {
      batches_.emplace_back(model_, piece_rows_, spec_.cost.target_width,
                            spec_.gives_input_gradient, sparse_nodes_);
    }
    while (std::ssize(scratches_) < team)
      scratches_.emplace_back(network(), spec_.cost, model_.outputs(), spec_.rows);
    if (matrix_rule_) matrix_rule_->make_room(team);
    reserve_terms();
  }

  // Each thread reads these at every step, so they must not lie beside what a step writes.
  void copy_missed_updates() {
    missed_.clear();
    if (!rule_) return;
    const std::span missed(optimizer().missed, model_.tensors);
    if (std::ranges::max(missed) > 0) missed_.assign(missed.begin(), missed.end());
  }

  void reserve(const Source& inputs) {
    for (Batch<T>& batch : batches_) batch.network.reserve(inputs);
    most_terms_ = stored_.has_rows() ? network().most_terms(inputs) : 0;
    reserve_terms();
  }

  Plan plan(Index team, double row_penalty) {
    return sums_shards_ ? Plan{} : network().plan(spec_.rows, team, row_penalty);
  }

  // Rows of a batch, with the dropout of the step that has these counters.
  [[nodiscard]] Pass pass(Range rows, const Counters& counters, double dropout_factor) const {
    const auto& optimizer = optimization_.optimizer;
    return {.rows = rows.size(),
            .first_row = rows.begin,
            .is_training = optimizer.has_value(),
            .dropout_key = optimizer ? draw(optimizer->dropout_seed, counters.steps) : 0,
            .dropout_factor = dropout_factor};
  }

  // All that comes before the update. After a barrier, has_failed() says whether it went wrong.
  void differentiate(const Step& step, Worker& worker) {
    if (optimization_.reports_squares) sweeps_.measure(parameters(), true, worker);
    if (!sums_shards_) return propagate(step, batches_.front(), {0, step.rows()}, worker, worker);
    // Each squad of threads has a batch, and takes its shards through it one after another.
    const Index squads = std::min(worker.size, shards_);
    const Index squad = worker.index * squads / worker.size;
    const Index leader = ceil_div(squad * worker.size, squads);
    const Rank rank{worker.index - leader, ceil_div((squad + 1) * worker.size, squads) - leader};
    const Range shards = Range{0, shards_}.part(squad, squads);
    Batch<T>& batch = batches_[squad];
    for (Index shard = shards.begin; shard < shards.end; ++shard) {
      const Range rows = Range{0, step.rows()}.part(shard, shards_, kGrain);
      for (Index first = rows.begin; first == rows.begin || first < rows.end;
           first += piece_rows_) {
        const Range piece = rows.block(first, piece_rows_);
        const bool adds = first > rows.begin;
        if (adds) worker.wait();
        propagate(step, batch, piece, rank, worker);
        if (worker.size > shards_) worker.wait();
        const Updater<T> sums = pieces_ ? pieces_->receiver(adds, nullptr, rank)
                                        : Updater<T>(shard_gradients_.at(shard), adds);
        batch.network.update(piece.size(), sums, {}, rank, workspace(worker));
        if (rank.index > 0) continue;
        const Totals totals = totals_of(step, batch, piece.size());
        *shard_totals_.at(shard, 0) = totals.cost + (adds ? *shard_totals_.at(shard, 0) : 0);
        *shard_totals_.at(shard, 1) = totals.weight + (adds ? *shard_totals_.at(shard, 1) : 0);
      }
    }
  }

  // These two are for one thread to call, after the barrier that follows differentiate().
  [[nodiscard]] Totals totals(const Step& step) const {
    if (!sums_shards_) return totals_of(step, batches_.front(), step.rows());
    return {sum_terms<double>(shards_, [&](Index shard) { return *shard_totals_.at(shard, 0); }),
            sum_terms<double>(shards_, [&](Index shard) { return *shard_totals_.at(shard, 1); })};
  }
  [[nodiscard]] double squares() const {
    return optimization_.reports_squares ? sweeps_.squares() : 0;
  }

  // Returns false, with nothing changed, if sharing the gradient threw.
  bool update(const Step& step, Worker& worker) {
    if (stored_.exists()) hand_over(step, receiver(!rule_, worker), worker);
    if (!rule_) return true;
    if (!stored_.exists()) {
      hand_over(step, updater(step.settings(), step.counters), worker);
    } else {
      if (optimization_.share_gradient) {
        if (!call_out(optimization_.share_gradient, worker)) return false;
        stored_.find_rows(worker);
      }
      worker.wait();
      apply_stored(step.settings(), step.counters, worker);
    }
    finish(step.counters, worker);
    return true;
  }

  [[nodiscard]] Updater<T> receiver(bool adds, Rank rank) const {
    const bool is_whole = !first_weights_.updates_sparsely && !first_weights_.is_frozen;
    return stored_.receiver(adds, is_whole ? &first_weights_ : nullptr, rank);
  }

  void apply_stored(const StepSettings& settings, const Counters& counters, Worker& worker) {
    stored_.apply(optimizer().clip_norm, updater(settings, counters), matrix_rule_.get(), worker,
                  workspace(worker).terms);
  }

  // What follows the update of the weights: the bound on their norms, and their average.
  void finish(const Counters& counters, Worker& worker) {
    if (const double limit = optimizer().max_norm; limit > 0) {
      worker.wait();
      sweeps_.bound_norms(parameters(), limit, worker);
    }
    if (const auto [values, decay] = optimization_.average; values != nullptr) {
      worker.wait();
      const double share = (1 - decay) / bias_correction(decay, counters.blends + 1);
      sweeps_.blend(parameters(), static_cast<T*>(values), static_cast<T>(share), worker);
    }
  }

  // Only with an optimizer.
  [[nodiscard]] double safe_gradient_norm(const StepSettings& settings) const {
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
    return rule_.value().safe_gradient_norm(settings, rate_factor_, optimizer().clip_norm);
  }

  // Whether a weight of a tensor that goes by rows has become NaN or infinite since the last call.
  bool take_broken_row() { return has_broken_row_.exchange(false); }

  [[nodiscard]] bool has_failed() const { return diverged_ || bad_input_ || risky_ || error_; }

  // What has gone wrong since the last call. It throws what the caller's code threw.
  Outcome take_outcome() {
    if (!has_failed()) return Outcome::kFine;
    const Outcome outcome = bad_input_  ? Outcome::kBadInput
                            : diverged_ ? Outcome::kDiverged
                                        : Outcome::kRisky;
    bad_input_ = diverged_ = risky_ = false;
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
    return outcome;
  }

 private:
  static constexpr Index kGrain = 8;  // rows, of the tallest tile

  void reserve_terms() {
    for (ThreadScratch<T>& scratch : scratches_)
      scratch.workspace.terms.reserve(most_terms_, row_units_);
  }

  [[nodiscard]] T* parameters() const { return static_cast<T*>(model_.parameters); }
  // These two are called only with an optimizer.
  // NOLINTBEGIN(bugprone-unchecked-optional-access)
  [[nodiscard]] const Optimizer& optimizer() const { return optimization_.optimizer.value(); }

  [[nodiscard]] Updater<T> updater(const StepSettings& settings, const Counters& counters) {
    Updater<T> updater(rule_.value(), settings, counters.updates + 1,
                       missed_.empty() ? nullptr : missed_.data(), parameters(),
                       static_cast<T*>(optimizer().slots), model_.size);
    updater.rows.has_broken = &has_broken_row_;
    return updater;
  }
  // NOLINTEND(bugprone-unchecked-optional-access)

  // Shards of at least 256 rows, or two, while their gradients are far smaller than the batch.
  [[nodiscard]] Index count_shards() const {
    constexpr Index kMostShards = 16;
    const Index rows = spec_.rows;
    if (spec_.cost.is_external() || rows < 32 || stored_.has_rows() ||
        model_.bytes() > machine::kMostShardedModel)
      return 1;
    Index batch_items = rows * model_.inputs;
    for (const StageSpec& stage : model_.stages) batch_items += 2 * rows * stage.width;
    Index shards = std::clamp<Index>(rows / 256, 2, kMostShards);
    shards = static_cast<Index>(std::bit_floor<std::size_t>(shards));
    while (shards > 1 && 2 * shards * model_.size > batch_items) shards /= 2;
    return shards;
  }

  // Sparse rows that a first layer makes dense go through a few at a time, if they are very wide.
  // The caller's cost must see the whole batch.
  [[nodiscard]] Index count_piece_rows() const {
    if (shards_ > 1) return ceil_div(ceil_div(spec_.rows, kGrain), shards_) * kGrain;
    if (!spec_.takes_sparse || sparse_nodes_ > 0 || spec_.cost.is_external()) return spec_.rows;
    return std::min(spec_.rows, rows_within_budget(model_, 0));
  }

  // Forward, cost and backward, for this thread's share of some rows of the step.
  void propagate(const Step& step, Batch<T>& batch, Range of_step, Rank rank, Worker& worker) {
    const Batches& data = step.batches;
    const Pass pass = this->pass(of_step, step.counters, step.settings().dropout_factor);
    const Selection selection{data.order, data.bounds[step.index] + of_step.begin};
    const Range rows = rank.part_of({0, pass.rows});
    Network<T>& network = batch.network;
    const HeadBatch<T> head =
        batch.for_head(network.output().gradient, step.settings().gradient_scale);
    const bool targets_are_gradient = spec_.cost.is_external() && !optimization_.cost;

    gather<T>(data.targets, selection, rows, targets_are_gradient ? head.results : head.targets);
    const T* weights = static_cast<const T*>(data.weights);
    for (Index row = rows.begin; row < rows.end; ++row) {
      batch.weights.data[row] = weights != nullptr ? weights[selection[row]] : 1;
    }
    if (!network.forward(data.inputs, selection, pass, rows, step.plan, worker,
                         workspace(worker))) {
      bad_input_ = true;
    }
    if (optimization_.cost) {
      const auto erased = [](Matrix<T> matrix) { return Matrix<void>{matrix.data, matrix.stride}; };
      const CostCall call{pass.rows,    erased(head.outputs), erased(head.targets),
                          head.weights, head.gradient_scale,  erased(head.results),
                          head.costs};
      if (!call_out(
              [&] {
                if (!bad_input_) optimization_.cost(call);
              },
              worker))
        return;
    } else if (!targets_are_gradient) {
      scratches_[worker.index].head.cost(head, rows);
    }
    if (!std::isfinite(
            sum_terms<double>(rows.size(), [&](Index i) { return head.costs[rows.begin + i]; }))) {
      diverged_ = true;
    }
    network.backward(pass, rows, step.plan, worker, workspace(worker));
    if (!data.is_guarded) return;
    if (!step.plan.empty()) worker.wait();  // other threads have written parts of these rows
    // These rows may take their share of the limit. A NaN is not within it.
    const bool is_safe =
        network.gradient_bound(rows, step.plan) * static_cast<double>(step.rows()) <=
        safe_gradient_norm(step.settings()) * static_cast<double>(rows.size());
    if (!is_safe) risky_ = true;
  }

  static Totals totals_of(const Step& step, const Batch<T>& batch, Index rows) {
    const auto sum = [rows](const T* items) {
      return sum_terms<double>(rows, [=](Index row) { return items[row]; });
    };
    return {sum(batch.costs.data),
            step.batches.weights != nullptr ? sum(batch.weights.data) : static_cast<double>(rows)};
  }

  // Gives the step's gradient to an updater.
  void hand_over(const Step& step, const Updater<T>& updater, Worker& worker) {
    if (pieces_) return pieces_->apply(0, updater, nullptr, worker, workspace(worker).terms);
    if (sums_shards_) return sweeps_.apply(shard_gradients_, shards_, 1, updater, worker);
    network().update(step.rows(), updater, step.plan, worker, workspace(worker));
  }

  // Runs the caller's code on its own thread, in the default floating-point mode.
  template <class Code>
  bool call_out(const Code& code, Worker& worker) {
    worker.wait();
    if (worker.index == 0) {
      try {
        const FloatMode mode(platform::kDefaultMode);
        code();
      } catch (...) {
        error_ = std::current_exception();
        if (!error_) sleep_until_exit();  // no C++ exception: the caller's runtime ends the thread
      }
    }
    worker.wait();
    return !error_;
  }

  const ModelSpec& model_;
  const TrainerSpec& spec_;
  std::size_t sparse_nodes_;
  Tensor first_weights_;
  Sweeps<T> sweeps_;
  StoredGradient<T> stored_;
  Index row_units_ = 0;  // the most of a tensor that goes by rows
  Index most_terms_ = 0;
  double rate_factor_ = 1;  // the largest of a tensor that trains
  Index shards_;
  Index piece_rows_;  // the most that a Batch holds
  bool sums_shards_;
  Buffer<T> shard_gradients_;
  Buffer<double> shard_totals_;  // the cost and the weight of each
  // The one shard's gradient and its touched rows, if a batch that goes by rows is cut into pieces.
  std::optional<StoredGradient<T>> pieces_;
  std::vector<Mask> piece_marks_;
  std::deque<Batch<T>> batches_;
  std::deque<ThreadScratch<T>> scratches_;
  Optimization optimization_;
  std::optional<Rule<T>> rule_;
  std::unique_ptr<MatrixRule<T>> matrix_rule_;
  std::vector<std::int64_t> missed_;
  std::exception_ptr error_;
  std::atomic<bool> bad_input_ = false;
  std::atomic<bool> diverged_ = false;
  std::atomic<bool> risky_ = false;
  std::atomic<bool> has_broken_row_ = false;
};

}  // namespace fusemlp
