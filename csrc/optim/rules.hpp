// The optimizers' update rules.
#pragma once

#include <limits>

#include "base/registry.hpp"
#include "kernels/vector.hpp"
#include "optim/updater.hpp"

namespace fusemlp {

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

// Adam (Kingma and Ba, 2015).
struct Adam {
  static constexpr std::string_view name = "adam";
  static constexpr int slots = 2;
  static constexpr bool corrects_bias = true;
  template <class V>
  static V change(V gradient, std::array<V, slots>& state, const Coefficients<V>& c) {
    auto& [mean, square] = state;
    mean = fma(c.momentum, mean, c.momentum_gap * gradient);
    square = fma(c.beta2, square, c.beta2_gap * gradient * gradient);
    return -c.rate * mean / (quick_sqrt(square) + c.epsilon);
  }
};

// SOAP uses Adam for the tensors that optim/soap.cpp does not precondition.
struct Soap : Adam {
  static constexpr std::string_view name = "soap";
};

using Optimizers = Registry<Sgd, Momentum, Nesterov, Adam, Soap>;

}  // namespace fusemlp
