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
  double gradient_scale;  // 1 / the batch's rows, or the like
  double dropout_factor;
};

// Where the state for the rows or the columns of a matrix lies, in items. Without any, it is -1.
struct SideSpec {
  Index state;     // among the slots: two square matrices, the statistics and then their basis
  Index proposal;  // among the proposals: one, for the next basis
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

// The numbers of one step, for one tensor.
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

// The gradients of some scattered rows of a tensor, one after another.
template <class T>
struct RowBlock {
  Matrix<T> sums;
  std::span<const std::int32_t> rows;
  Index width;
};

// What is done with a gradient, for both kinds of block. The context is a TensorUpdate.
template <class T>
struct UpdateFunctions {
  BlockFunction<T> on_block = nullptr;
  void (*on_rows)(const void* context, const RowBlock<T>& block) = nullptr;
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

// 1 - decay^steps, by squaring, which is quicker than pow() and the same on every platform.
inline double bias_correction(double decay, std::int64_t steps) {
  double power = 1;
  for (; steps > 0 && power > 0; steps /= 2, decay *= decay) {
    if (steps % 2 != 0) power *= decay;
  }
  return 1 - power;
}

// Receives the gradient of one tensor.
template <class T>
struct TensorUpdate {
  Matrix<T> values;
  T* slots = nullptr;  // laid out like the values, one copy after another
  Index slot_count = 0;
  Index slot_step = 0;
  Coefficients<T> coefficients{};
  UpdateFunctions<T> functions{};
  const Tiles<T>* tiles = nullptr;
  bool ignores_zero = false;

  // It holds a pointer to this object.
  [[nodiscard]] Epilogue<T> epilogue() const {
    return {functions.on_block,
            this,
            {values.stride, values.data, nullptr, slots, slot_count, slot_step, ignores_zero},
            tiles};
  }
};

// What a step needs for the tensors that go by rows.
struct RowStep {
  Mask* marks = nullptr;                    // if set, each row that gets a gradient is marked
  std::atomic<bool>* has_broken = nullptr;  // set if a weight becomes NaN or infinite
};

template <class T>
class Updater {
 public:
  // Applies a rule as its update number `updates`, counted from 1, less those that a tensor has
  // `missed`. Each slot has `size` items.
  Updater(const Rule<T>& rule, const StepSettings& settings, std::int64_t updates,
          const std::int64_t* missed, T* parameters, T* slots, Index size);

  // Writes gradients to an array that is laid out like the parameters, or adds them to it.
  Updater(T* gradient, bool add);

  [[nodiscard]] TensorUpdate<T> of(const Tensor& tensor) const {
    TensorUpdate<T> update = whole_;
    update.values = tensor.in(whole_.values.data);
    if (update.slot_count > 0) update.slots += tensor.offset;
    Coefficients<T>& c = update.coefficients;
    if (missed_ != nullptr && missed_[tensor.number] > 0)
      c = coefficients(updates_ - missed_[tensor.number]);
    c.rate *= static_cast<T>(tensor.rate_factor);
    if (!tensor.is_weight) c.l1 = c.twice_l2 = c.decay = 0;
    return update;
  }

  // These three are only for an updater that has a rule.
  [[nodiscard]] std::int64_t number() const { return updates_; }
  [[nodiscard]] double rate() const { return settings_->rate; }
  [[nodiscard]] bool has_penalty() const { return settings_->l1 != 0 || settings_->l2 != 0; }

  RowStep rows;

 private:
  [[nodiscard]] Coefficients<T> coefficients(std::int64_t updates) const;

  const Rule<T>* rule_ = nullptr;
  const StepSettings* settings_ = nullptr;
  std::int64_t updates_ = 0;
  const std::int64_t* missed_ = nullptr;
  TensorUpdate<T> whole_;
};

}  // namespace fusemlp
