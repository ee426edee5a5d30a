// What one step does with a gradient: applies an optimizer's rule, or stores it.
#pragma once

#include <atomic>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/tensor.hpp"
#include "kernels/product.hpp"

namespace fusemlp {

// One row of the table of settings that Python passes.
struct StepSettings {
  double rate;
  double momentum;
  double l1;
  double l2;
  double decay;
  // Each row's gradient is multiplied by this, which is usually 1 / the batch's rows.
  double gradient_scale;
  double dropout_factor;
};

// Says where SOAP's state for one side of a matrix lies. Both offsets are in items, and are -1 if
// that side is not preconditioned.
struct SideSpec {
  // Two square matrices start here in the slots: the statistics, and then their eigenbasis.
  Index state;
  // The next basis starts here in the proposals.
  Index proposal;
};

// A weight tensor that a MatrixRule updates, perhaps with the next tensor as one more row.
struct MatrixSpec {
  Index weight;
  bool has_bias;
  SideSpec left;
  SideSpec right;
};

// An optimizer, with the settings that hold for all its steps.
struct RuleSpec {
  std::string name;
  double beta2 = 0;
  double epsilon = 0;
  bool corrects_epsilon = true;
  std::vector<MatrixSpec> matrices;
  // Between calls, the caller may propose bases for the update that has this number.
  const void* proposals = nullptr;
  Index proposal_items = 0;
  const std::int64_t* proposed_for = nullptr;
};

// The numbers that a rule needs for one step of one tensor.
template <class Number>
struct Coefficients {
  Number rate;          // for Adam, with both bias corrections folded in
  Number momentum;      // Adam's beta1
  Number momentum_gap;  // 1 - momentum, formed in double precision
  Number beta2;
  Number beta2_gap;
  Number epsilon;
  Number l1;
  Number twice_l2;
  Number decay;  // the share of a weight that decoupled decay removes

  template <class Other>
  [[nodiscard, gnu::always_inline]] Coefficients<Other> as() const {
    return {rate, momentum, momentum_gap, beta2, beta2_gap, epsilon, l1, twice_l2, decay};
  }
};

// The gradients of some scattered inputs of a tensor. Row i of `sums` belongs to inputs[i].
template <class T>
struct SparseBlock {
  Matrix<T> sums;
  std::span<const std::int32_t> inputs;
  Index width;
};

// The functions that consume a dense and a sparse block of a gradient. Their context is a
// TensorUpdate.
template <class T>
struct UpdateFunctions {
  BlockFunction<T> on_block = nullptr;
  void (*on_sparse_block)(const void* context, const SparseBlock<T>& block) = nullptr;
};

// An optimizer's compiled code. `plain` leaves out L1 and decoupled decay, which are rare.
template <class T>
struct Rule {
  explicit Rule(RuleSpec given);

  // The largest norm of a gradient for which a step can neither overflow nor move a weight far. It
  // is negative if the settings alone could do that. `rate_factor` is the largest of any tensor.
  [[nodiscard]] double safe_gradient_norm(const StepSettings& settings, double rate_factor,
                                          double clip_norm) const;

  RuleSpec spec;
  UpdateFunctions<T> plain;
  UpdateFunctions<T> general;
  const Tiles<T>* plain_tiles = nullptr;
  Index slots = 0;
  bool corrects_bias = false;
};

std::vector<std::string_view> rule_names();

// Returns 1 - decay^steps. Repeated squaring is quicker than pow(), and the same on every platform.
inline double bias_correction(double decay, std::int64_t steps) {
  double power = 1;
  for (; steps > 0 && power > 0; steps /= 2, decay *= decay) {
    if (steps % 2 != 0) power *= decay;
  }
  return 1 - power;
}

// All that is needed to apply or store the gradient of one tensor.
template <class T>
struct TensorUpdate {
  Matrix<T> values;
  // Each slot is laid out like the values, and they lie `slot_step` items apart.
  T* slots = nullptr;
  Index slot_count = 0;
  Index slot_step = 0;
  Coefficients<T> coefficients{};
  UpdateFunctions<T> functions{};
  const Tiles<T>* tiles = nullptr;
  bool ignores_zero = false;

  // The epilogue holds a pointer to this object.
  [[nodiscard]] Epilogue<T> epilogue() const {
    return {functions.on_block,
            this,
            {values.stride, values.data, nullptr, slots, slot_count, slot_step, ignores_zero},
            tiles};
  }
};

// What a sparse update records as it goes. Either pointer may be null.
struct SparseTracking {
  // The bit of each input that gets a gradient is set in this mask.
  Mask* touched = nullptr;
  // This flag is set if a weight becomes NaN or infinite.
  std::atomic<bool>* wrote_non_finite = nullptr;
};

// Takes the gradient of one step, tensor by tensor, and either applies a rule or stores it.
template <class T>
class Updater {
 public:
  // Applies a rule as its update number `updates`, counted from 1, less those that a tensor has
  // `missed`. Each slot has `size` items.
  Updater(const Rule<T>& rule, const StepSettings& settings, std::int64_t updates,
          const std::int64_t* missed, T* parameters, T* slots, Index size);

  // Writes gradients to an array that is laid out like the parameters, or adds them to it.
  Updater(T* gradient, bool add);

  // A statistic's change is added to it as it is.
  [[nodiscard]] TensorUpdate<T> for_tensor(const Tensor& tensor) const {
    const bool is_change = tensor.is_statistic && rule_ != nullptr;
    TensorUpdate<T> update = is_change ? Updater(whole_.values.data, true).whole_ : whole_;
    update.values = tensor.in(whole_.values.data);
    if (update.slot_count > 0) update.slots += tensor.offset;
    Coefficients<T>& c = update.coefficients;
    if (missed_ != nullptr && missed_[tensor.number] > 0)
      c = coefficients(updates_ - missed_[tensor.number]);
    c.rate *= static_cast<T>(tensor.rate_factor);
    c.decay *= static_cast<T>(tensor.decay_factor);
    if (!tensor.is_weight) c.l1 = c.twice_l2 = c.decay = 0;
    return update;
  }

  // Returns the array to which this adds gradients, or null if it does not add them.
  [[nodiscard]] const T* earlier_sums() const { return adds_ ? whole_.values.data : nullptr; }

  // Only an updater that applies a rule has a number, a rate and penalties.
  [[nodiscard]] std::int64_t number() const { return updates_; }
  [[nodiscard]] double rate() const { return settings_->rate; }
  [[nodiscard]] bool has_penalty() const { return settings_->l1 != 0 || settings_->l2 != 0; }

  SparseTracking sparse;

 private:
  [[nodiscard]] Coefficients<T> coefficients(std::int64_t updates) const;

  const Rule<T>* rule_ = nullptr;
  const StepSettings* settings_ = nullptr;
  std::int64_t updates_ = 0;
  const std::int64_t* missed_ = nullptr;
  bool adds_ = false;
  TensorUpdate<T> whole_;
};

}  // namespace fusemlp
