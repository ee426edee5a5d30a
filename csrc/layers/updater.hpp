// Where a tensor lies in the flat parameter array, and what one step does with its gradient.
#pragma once

#include "kernels/optimizers.hpp"
#include "kernels/reductions.hpp"

namespace fusemlp {

// Rows, columns and stride are as stored. A transposed weight matrix has a row for each unit.
struct Tensor {
  Index offset = 0;
  Index rows = 0;
  Index columns = 0;
  Index stride = 0;
  bool transposed = false;
  bool is_weight = false;  // penalties, decay and the max-norm bound apply to it
  double rate_factor = 1;

  template <class T>
  [[nodiscard]] Matrix<T> in(T* flat) const {
    return {flat + offset, stride};
  }
};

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

template <class T>
struct Rule {
  BlockFunction<T> plain = nullptr;
  BlockFunction<T> general = nullptr;
  int slots = 0;
  bool corrects_bias = false;
  double beta2 = 0;
  double epsilon = 0;
  bool corrects_epsilon = true;

  static Rule named(std::string_view name) {
    Rule rule;
    Optimizers::find(name, [&]<class Optimizer>(Optimizer) {
      rule.plain = run_on_block<T, Update<T, Optimizer, true>>;
      rule.general = run_on_block<T, Update<T, Optimizer, false>>;
      rule.slots = Optimizer::slots;
      rule.corrects_bias = std::is_same_v<Optimizer, Adam>;
    });
    return rule;
  }
};

// 1 - decay^steps, by squaring, which is quicker than pow() and the same on every platform.
inline double bias_correction(double decay, std::int64_t steps) {
  double power = 1;
  for (; steps > 0 && power > 0; steps /= 2, decay *= decay) {
    if (steps % 2 != 0) power *= decay;
  }
  return 1 - power;
}

template <class T>
class Updater {
 public:
  // Applies a rule as its update number `updates`, counted from 1.
  Updater(const Rule<T>& rule, const StepSettings& settings, std::int64_t updates, T* parameters,
          T* state, Index size)
      : flat_(parameters), state_(state), size_(size), slots_(rule.slots) {
    double rate = settings.rate;
    double epsilon = rule.epsilon;
    if (rule.corrects_bias) {
      const double root = std::sqrt(bias_correction(rule.beta2, updates));
      rate *= root / bias_correction(settings.momentum, updates);
      if (rule.corrects_epsilon) epsilon *= root;
    }
    coefficients_ = {.rate = static_cast<T>(rate),
                     .momentum = static_cast<T>(settings.momentum),
                     .momentum_gap = static_cast<T>(1 - settings.momentum),
                     .beta2 = static_cast<T>(rule.beta2),
                     .beta2_gap = static_cast<T>(1 - rule.beta2),
                     .epsilon = std::max(static_cast<T>(epsilon), std::numeric_limits<T>::min()),
                     .l1 = static_cast<T>(settings.l1),
                     .twice_l2 = static_cast<T>(2 * settings.l2),
                     .decay = static_cast<T>(settings.rate * settings.decay)};
    const bool plain = settings.l1 == 0 && settings.decay == 0;
    function_ = plain ? rule.plain : rule.general;
    ignores_zero_ = plain && slots_ == 0 && settings.l2 == 0;
  }

  // Writes gradients to an array that is laid out like the parameters, or adds them to it.
  Updater(T* gradient, bool add)
      : function_(add ? run_on_block<T, KeepGradient<T, true>>
                      : run_on_block<T, KeepGradient<T, false>>),
        flat_(gradient),
        ignores_zero_(add) {}

  [[nodiscard]] UpdateTarget<T> target(const Tensor& tensor) const {
    UpdateTarget<T> target{.weights = tensor.in(flat_),
                           .state = slots_ > 0 ? state_ + tensor.offset : nullptr,
                           .slot_step = size_,
                           .coefficients = coefficients_,
                           .footprint = {.stride = tensor.stride, .ignores_zero = ignores_zero_}};
    Coefficients<T>& c = target.coefficients;
    c.rate *= static_cast<T>(tensor.rate_factor);
    if (!tensor.is_weight) c.l1 = c.twice_l2 = c.decay = 0;
    target.footprint.written[0] = target.weights.data;
    for (int slot = 0; slot < slots_; ++slot) {
      target.footprint.written[slot + 1] = target.state + slot * size_;
    }
    return target;
  }

  [[nodiscard]] Deferred<T> deferred(const UpdateTarget<T>& target) const {
    return {function_, &target, target.footprint};
  }

  // Plain SGD is cheap enough to run in registers.
  using InRegisters = Update<T, Sgd, true>;
  [[nodiscard]] bool fits_in_registers() const { return function_ == run_on_block<T, InRegisters>; }

 private:
  BlockFunction<T> function_;
  T* flat_;
  T* state_ = nullptr;
  Index size_ = 0;
  int slots_ = 0;
  Coefficients<T> coefficients_{};
  bool ignores_zero_;
};

}  // namespace fusemlp
