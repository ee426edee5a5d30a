// The gradient of a step that cannot apply it at once, as with clipping, SOAP or MPI.
#pragma once

#include <cmath>
#include <numeric>

#include "engine/interface.hpp"
#include "layers/kinds.hpp"
#include "optim/matrix_rule.hpp"
#include "optim/parameter_passes.hpp"
#include "optim/sparse_updates.hpp"

namespace fusemlp {

// Lists a model's tensors or, if `sparse` is given, only those that do or do not update sparsely.
inline std::vector<Tensor> tensors_of(const ModelSpec& model, std::optional<bool> sparse = {}) {
  std::vector<Tensor> tensors;
  for (const StageSpec& stage : model.stages) {
    for (const Tensor& tensor : stage.tensors) {
      if (!sparse || *sparse == tensor.updates_sparsely) tensors.push_back(tensor);
    }
  }
  return tensors;
}

// Stores a whole gradient in the caller's array, and applies it later. Each thread of a team calls
// the methods that take a rank or a worker.
template <class T>
class StoredGradient {
 public:
  explicit StoredGradient(const ModelSpec& model)
      : sparse_tensors_(tensors_of(model, true)),
        dense_tensors_(tensors_of(model, false)),
        first_weights_(
            std::ranges::find(model.stages, kinds::kAffine.name, &StageSpec::kind)->tensors.at(0)),
        dense_(dense_tensors_) {}

  void store_in(T* values, Mask* touched) {
    values_ = values;
    touched_ = touched;
  }

  [[nodiscard]] bool exists() const { return values_ != nullptr; }
  [[nodiscard]] bool has_sparse_tensors() const { return !sparse_tensors_.empty(); }

  // Returns an updater that stores a batch's gradient here, or adds it. If the first layer does not
  // update sparsely, all of its inputs count as touched.
  [[nodiscard]] Updater<T> accumulator(bool adds, Rank rank) const {
    Updater<T> updater(values_, adds);
    if (touched_ == nullptr) return updater;
    updater.sparse.touched = touched_;
    if (!adds) sparse().clear(rank);
    if (!first_weights_.updates_sparsely && !first_weights_.is_frozen)
      sparse().touch_all(first_weights_, rank);
    return updater;
  }

  // Finds the touched inputs again, after other code has changed the gradient.
  void find_touched(Rank rank) const { sparse().touch_nonzeros(rank); }

  // Gives the gradient to the updater, times `scale`.
  void apply(double scale, const Updater<T>& updater, MatrixRule<T>* matrix_rule, Worker& worker,
             SparseTerms<T>& terms) {
    const auto factor = static_cast<T>(scale);
    dense_.apply({values_, 0}, 1, factor, updater, worker,
                 matrix_rule != nullptr ? &matrix_rule->updated_tensors() : nullptr);
    sparse().apply(factor, updater, worker, terms);
    if (matrix_rule != nullptr) matrix_rule->apply(values_, factor, updater, worker);
  }

  // Returns the norm to every thread. It is NaN or infinite if an entry is.
  [[nodiscard]] double norm(Worker& worker) {
    dense_.measure(values_, false, worker);
    if (has_sparse_tensors()) sparse().measure(sparse_squares_, worker);
    worker.wait();
    if (!has_sparse_tensors()) return dense_.norm();
    const double squares = std::accumulate(sparse_squares_.begin(), sparse_squares_.end(), 0.0);
    return std::hypot(dense_.norm(), std::sqrt(squares));
  }

  // Scans an array that is laid out like the parameters, without the tensors that update sparsely.
  [[nodiscard]] bool dense_part_is_finite(const T* flat) const {
    return std::ranges::all_of(dense_tensors_, [flat](const Tensor& tensor) {
      return tensor.is_frozen || all_finite(flat + tensor.offset, tensor.rows * tensor.stride);
    });
  }

 private:
  [[nodiscard]] SparseGradient<T> sparse() const { return {sparse_tensors_, values_, touched_}; }

  std::vector<Tensor> sparse_tensors_;
  std::vector<Tensor> dense_tensors_;
  Tensor first_weights_;
  ParameterPasses<T> dense_;
  T* values_ = nullptr;
  Mask* touched_ = nullptr;
  std::array<double, InputShare::kBuckets> sparse_squares_{};
};

}  // namespace fusemlp
