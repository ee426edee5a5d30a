// A step's gradient where it is stored before it is applied, and the rule that applies it.
#pragma once

#include <numeric>

#include "engine/interface.hpp"
#include "optim/matrix_rule.hpp"
#include "optim/row_updates.hpp"
#include "optim/sweeps.hpp"

namespace fusemlp {

template <class Keep>
std::vector<Tensor> tensors_of(const ModelSpec& model, const Keep& keep) {
  std::vector<Tensor> tensors;
  for (const StageSpec& stage : model.stages) {
    std::ranges::copy_if(stage.tensors, std::back_inserter(tensors), keep);
  }
  return tensors;
}

inline std::vector<Tensor> tensors_of(const ModelSpec& model) {
  return tensors_of(model, [](const Tensor& /*tensor*/) { return true; });
}

// Each thread of a team calls the methods that take a rank or a worker.
template <class T>
class StoredGradient {
 public:
  explicit StoredGradient(const ModelSpec& model)
      : by_rows_(tensors_of(model, [](const Tensor& tensor) { return tensor.updates_sparsely; })),
        whole_(tensors_of(model, [](const Tensor& tensor) { return !tensor.updates_sparsely; })),
        sweeps_(whole_) {}

  void configure(const Optimization& optimization) {
    if (optimization.optimizer && optimization.gradient != nullptr && has_rows() &&
        optimization.touched == nullptr) {
      throw std::invalid_argument("A gradient that goes by rows needs its marks.");
    }
    store_in(static_cast<T*>(optimization.gradient), optimization.touched);
  }

  void store_in(T* values, Mask* marks) {
    values_ = values;
    marks_ = marks;
  }

  [[nodiscard]] bool exists() const { return values_ != nullptr; }
  [[nodiscard]] bool has_rows() const { return !by_rows_.empty(); }

  // What stores a batch's gradient, or adds it. A dense batch touches all of the `first_weights`.
  [[nodiscard]] Updater<T> receiver(bool adds, const Tensor* first_weights, Rank rank) const {
    Updater<T> updater(values_, adds);
    if (marks_ == nullptr) return updater;
    updater.rows.marks = marks_;
    if (!adds) rows().clear(rank);
    if (first_weights != nullptr) rows().mark_all(*first_weights, rank);
    return updater;
  }

  // After other code has changed it.
  void find_rows(Rank rank) const { rows().mark_nonzeros(rank); }

  // Clips it, if there is a limit, and applies it.
  void apply(double limit, const Updater<T>& updater, MatrixRule<T>* matrix_rule, Worker& worker,
             RowTerms<T>& room) {
    T factor = 1;
    if (limit > 0) {
      measure(worker);
      worker.wait();
      factor = static_cast<T>(std::min(1.0, limit / measured_norm()));
    }
    sweeps_.apply({values_, 0}, 1, factor, updater, worker,
                  matrix_rule != nullptr ? &matrix_rule->claims() : nullptr);
    rows().apply(factor, updater, worker, room);
    if (matrix_rule != nullptr) matrix_rule->apply(values_, factor, updater, worker);
  }

  // For one thread. It is NaN or infinite if an entry is.
  [[nodiscard]] double norm() {
    measure({});
    return measured_norm();
  }

  // Of any array that is laid out like the parameters.
  [[nodiscard]] bool is_finite_but_for_rows(const T* flat) const {
    return std::ranges::all_of(whole_, [flat](const Tensor& tensor) {
      return tensor.is_frozen || all_finite(flat + tensor.offset, tensor.rows * tensor.stride);
    });
  }

 private:
  [[nodiscard]] StoredRows<T> rows() const { return {by_rows_, values_, marks_}; }

  void measure(Rank rank) {
    sweeps_.measure(values_, false, rank);
    if (has_rows()) rows().measure(row_squares_, rank);
  }

  [[nodiscard]] double measured_norm() const {
    if (!has_rows()) return sweeps_.norm();
    const double squares = std::accumulate(row_squares_.begin(), row_squares_.end(), 0.0);
    return std::hypot(sweeps_.norm(), std::sqrt(squares));
  }

  std::vector<Tensor> by_rows_;
  std::vector<Tensor> whole_;
  Sweeps<T> sweeps_;
  T* values_ = nullptr;
  Mask* marks_ = nullptr;
  std::array<double, RowShare::kBuckets> row_squares_{};
};

}  // namespace fusemlp
