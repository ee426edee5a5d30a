// Update rules, as epilogues of the product that makes a gradient.
#pragma once

#include <limits>

#include "kernels/epilogue.hpp"
#include "kernels/registry.hpp"

namespace fusemlp {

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
};

// A rule turns a gradient into the change of a weight, and keeps `slots` numbers for each weight.

struct Sgd {
  static constexpr std::string_view name = "sgd";
  static constexpr int slots = 0;
  template <class V>
  static V change(V gradient, std::array<V, slots>& /*state*/, const Coefficients<V>& c) {
    return -c.rate * gradient;
  }
};

struct Momentum {
  static constexpr std::string_view name = "momentum";
  static constexpr int slots = 1;
  template <class V>
  static V change(V gradient, std::array<V, slots>& state, const Coefficients<V>& c) {
    auto& [velocity] = state;
    velocity = fnma(c.rate, gradient, c.momentum * velocity);
    return velocity;
  }
};

struct Nesterov {
  static constexpr std::string_view name = "nesterov";
  static constexpr int slots = 1;
  template <class V>
  static V change(V gradient, std::array<V, slots>& state, const Coefficients<V>& c) {
    return fnma(c.rate, gradient, c.momentum * Momentum::change(gradient, state, c));
  }
};

// On x86 the square root and the division of a float share one slow unit. One Newton step on the
// processor's estimate of 1 / sqrt(x) keeps 22 bits, and leaves that unit to the division.
template <class V>
[[gnu::always_inline]] inline V quick_sqrt(V x) {
  if constexpr (std::is_same_v<V, Vec<float>> && kHasGoodEstimates) {
    const V inverse = rsqrt(max(x, V(std::numeric_limits<float>::min())));
    const V root = x * inverse;
    return root * fnma(root, inverse * V(0.5F), V(1.5F));
  }
  return sqrt(x);
}

// Kingma and Ba (2015).
struct Adam {
  static constexpr std::string_view name = "adam";
  static constexpr int slots = 2;
  template <class V>
  static V change(V gradient, std::array<V, slots>& state, const Coefficients<V>& c) {
    auto& [mean, square] = state;
    mean = fma(c.momentum, mean, c.momentum_gap * gradient);
    square = fma(c.beta2, square, c.beta2_gap * gradient * gradient);
    return -c.rate * mean / (quick_sqrt(square) + c.epsilon);
  }
};

using Optimizers = Registry<Sgd, Momentum, Nesterov, Adam>;

// The tensor that an update changes.
template <class T>
struct UpdateTarget {
  Matrix<T> weights;
  T* state;  // laid out like the weights, one copy for each slot
  Index slot_step;
  Coefficients<T> coefficients;
  Footprint<T> footprint;
};

// Plain leaves out L1 and decoupled decay, which are rare.
template <class T, class Rule, bool Plain>
class Update {
 public:
  using Context = UpdateTarget<T>;

  explicit Update(const Context& target) : Update(target, target.coefficients) {}

  [[gnu::always_inline]] void operator()(Index row, Index column, Vec<T> gradient) const {
    const Index at = row * weights_.stride + column;
    const Vec<T> weight = load(weights_.data + at);
    gradient = fma(c_.twice_l2, weight, gradient);
    if constexpr (!Plain) gradient += select(weight == 0, Vec<T>(0), copysign(c_.l1, weight));
    std::array<Vec<T>, Rule::slots> state;
    for (int slot = 0; slot < Rule::slots; ++slot) {
      state[slot] = load(state_ + slot * slot_step_ + at);
    }
    Vec<T> change = Rule::change(gradient, state, c_);
    if constexpr (!Plain) change = fnma(c_.decay, weight, change);
    store(weights_.data + at, weight + change);
    for (int slot = 0; slot < Rule::slots; ++slot) {
      store(state_ + slot * slot_step_ + at, state[slot]);
    }
  }

  Footprint<T> footprint;

 private:
  Update(const Context& target, const Coefficients<T>& c)
      : footprint(target.footprint),
        weights_(target.weights),
        state_(target.state),
        slot_step_(target.slot_step),
        c_{c.rate,    c.momentum, c.momentum_gap, c.beta2, c.beta2_gap,
           c.epsilon, c.l1,       c.twice_l2,     c.decay} {}

  Matrix<T> weights_;
  T* state_;
  Index slot_step_;
  Coefficients<Vec<T>> c_;
};

// Keeps the gradient itself in the target's `weights`, in place of what is there or added to it.
template <class T, bool Add>
class KeepGradient {
 public:
  using Context = UpdateTarget<T>;

  explicit KeepGradient(const Context& target) : kept_(target.weights) {}

  [[gnu::always_inline]] void operator()(Index row, Index column, Vec<T> gradient) const {
    if constexpr (Add) gradient += load(kept_.at(row, column));
    store(kept_.at(row, column), gradient);
  }

 private:
  Matrix<T> kept_;
};

}  // namespace fusemlp
