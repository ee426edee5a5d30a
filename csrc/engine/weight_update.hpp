// The second half of a training step, in which the optimizer changes the weights.
#pragma once

#include "engine/gradient.hpp"

namespace fusemlp {

// Holds a trainer's optimizer, and applies it. The methods that use the optimizer need it to exist.
// NOLINTBEGIN(bugprone-unchecked-optional-access)
template <class T>
class WeightUpdate {
 public:
  explicit WeightUpdate(const ModelSpec& model)
      : stored(model), passes(tensors_of(model)), model_(model) {
    for (const Tensor& tensor : tensors_of(model)) {
      if (!tensor.is_frozen)
        largest_rate_factor_ = std::max(largest_rate_factor_, tensor.rate_factor);
    }
  }

  void configure(Optimization given) {
    rule_.reset();
    matrix_rule_.reset();
    if (const auto& optimizer = given.optimizer) {
      const Rule<T> rule(optimizer->rule);
      const bool is_sparse = stored.has_sparse_tensors();
      if (optimizer->slot_items < rule.slots * model_.size ||
          (!rule.spec.matrices.empty() && (given.gradient == nullptr || is_sparse)) ||
          (is_sparse && optimizer->slot_items != rule.slots * model_.size)) {
        throw std::invalid_argument("The optimizer's state does not fit its rule.");
      }
      if (is_sparse && given.gradient != nullptr && given.touched == nullptr)
        throw std::invalid_argument("Sparse updates need the mask of touched inputs.");
      matrix_rule_ = MatrixRule<T>::make(rule.spec, tensors_of(model_),
                                         static_cast<T*>(optimizer->slots), optimizer->slot_items);
      reserve(team_);
      rule_ = rule;
    }
    stored.store_in(static_cast<T*>(given.gradient), given.touched);
    optimization = std::move(given);
  }

  // Allocates the working memory for a team of this size.
  void reserve(Index team) {
    team_ = std::max(team_, team);
    if (matrix_rule_) matrix_rule_->reserve(team_);
  }

  [[nodiscard]] bool has_optimizer() const { return rule_.has_value(); }
  [[nodiscard]] T* parameters() const { return static_cast<T*>(model_.parameters); }

  // Copies the counts of missed updates. Each thread reads them at every step, and the originals
  // may share a cache line with counters that each step writes.
  void copy_missed_updates() {
    missed_.clear();
    if (!rule_) return;
    const std::span missed(optimizer().missed, model_.tensors);
    if (std::ranges::max(missed) > 0) missed_.assign(missed.begin(), missed.end());
  }

  // The largest norm of a gradient that a guarded step accepts.
  [[nodiscard]] double safe_gradient_norm(const StepSettings& settings) const {
    return rule_.value().safe_gradient_norm(settings, largest_rate_factor_, optimizer().clip_norm);
  }

  // An updater that applies the optimizer's rule to the gradients that it is given.
  [[nodiscard]] Updater<T> updater(const StepSettings& settings, const Counters& counters) {
    Updater<T> updater(rule_.value(), settings, counters.updates + 1,
                       missed_.empty() ? nullptr : missed_.data(), parameters(),
                       static_cast<T*>(optimizer().slots), model_.size);
    updater.sparse.wrote_non_finite = &wrote_non_finite_;
    return updater;
  }

  // Returns the factor that clips the stored gradient by its own norm.
  [[nodiscard]] double own_clip_factor(Worker& worker) {
    const double limit = optimizer().clip_norm;
    return limit > 0 ? clip_factor(stored.norm(worker), limit) : 1;
  }

  // Applies the stored gradient times a factor, and finishes the update.
  void apply_stored(const StepSettings& settings, double factor, const Counters& counters,
                    Worker& worker, SparseTerms<T>& terms) {
    stored.apply(factor, updater(settings, counters), matrix_rule_.get(), worker, terms);
    finish(counters, worker);
  }

  // Says whether the optimizer takes each gradient as it is summed, and no other pass follows.
  [[nodiscard]] bool is_one_pass() const {
    return !stored.exists() && optimizer().max_norm == 0 && optimizer().bounds == nullptr &&
           optimization.average.values == nullptr;
  }

  // Ends an update: applies the bounds, and updates the moving average of the weights.
  void finish(const Counters& counters, Worker& worker) {
    if (const double limit = optimizer().max_norm; limit > 0) {
      worker.wait();
      passes.bound_norms(parameters(), limit, worker);
    }
    if (const auto* lower = static_cast<const T*>(optimizer().bounds)) {
      worker.wait();
      passes.clip(parameters(), lower, lower + model_.size, worker);
      if (!optimizer().ascending.empty()) worker.wait();
      passes.make_ascending(parameters(), optimizer().ascending, worker);
    }
    if (const auto [values, decay] = optimization.average; values != nullptr) {
      worker.wait();
      const double share = (1 - decay) / bias_correction(decay, counters.averaged + 1);
      passes.update_average(parameters(), static_cast<T*>(values), static_cast<T>(share), worker);
    }
  }

  // Returns whether the updates since the last call wrote only finite numbers. A guarded update is
  // proven to, and a sparse one checks each weight as it writes it. All else is scanned. That
  // includes the optimizer's slots after the first, since an infinite second moment would silently
  // stop Adam.
  bool wrote_only_finite(bool is_guarded, const Threads& threads) {
    if (wrote_non_finite_ && wrote_non_finite_.exchange(false)) return false;
    if (is_guarded) return true;
    // A moving average takes in every weight, touched or not.
    const bool scans_all = !stored.has_sparse_tensors() || optimization.average.values != nullptr;
    const auto is_finite = [&](const T* flat, Index items) {
      if (!scans_all) return stored.dense_part_is_finite(flat);
      std::atomic<bool> finite = true;
      for_parts_of_array(items, kBytes<T>, threads, [&](Range part) {
        if (!all_finite(flat + part.begin, part.size())) finite = false;
      });
      return finite.load();
    };
    const Index size = model_.size;
    bool finite = is_finite(parameters(), size);
    for (Index at = size; finite && rule_ && at < optimizer().slot_items; at += size) {
      finite = is_finite(static_cast<const T*>(optimizer().slots) + at,
                         std::min(size, optimizer().slot_items - at));
    }
    return finite;
  }

  Optimization optimization;
  StoredGradient<T> stored;
  ParameterPasses<T> passes;

 private:
  [[nodiscard]] const Optimizer& optimizer() const { return optimization.optimizer.value(); }

  const ModelSpec& model_;
  double largest_rate_factor_ = 1;
  Index team_ = 1;
  std::optional<Rule<T>> rule_;
  std::unique_ptr<MatrixRule<T>> matrix_rule_;
  std::vector<std::int64_t> missed_;
  std::atomic<bool> wrote_non_finite_ = false;
};
// NOLINTEND(bugprone-unchecked-optional-access)

}  // namespace fusemlp
