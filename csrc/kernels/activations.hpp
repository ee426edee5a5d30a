// Activation functions with their derivatives. Each gives NaN for NaN.
#pragma once

#include <numbers>

#include "base/registry.hpp"
#include "kernels/exponentials.hpp"

namespace fusemlp {

template <class V>
struct ValueAndSlope {
  V value;
  V slope;
};

// An activation is a struct with a `name` and an apply(), and is listed in Activations at the end
// of this file. V is a SIMD vector, and `setting` is the activation's parameter, if it has one. If
// the slope at the value y is a + b y - y^2, the struct may give {a, b} as `slope_by_value`, and
// then its slopes are not stored.

struct Identity {
  static constexpr std::string_view name = "identity";
  template <class V>
  static ValueAndSlope<V> apply(V x, V /*setting*/) {
    return {x, V(1)};
  }
};

struct Relu {
  static constexpr std::string_view name = "relu";
  template <class V>
  static ValueAndSlope<V> apply(V x, V /*setting*/) {
    return {select(x < 0, V(0), x), select(x > 0, V(1), V(0))};
  }
};

// max(0, x) + setting * min(0, x)
struct LeakyRelu {
  static constexpr std::string_view name = "leaky_relu";
  template <class V>
  static ValueAndSlope<V> apply(V x, V setting) {
    const V slope = select(x > 0, V(1), setting);
    return {x * slope, slope};
  }
};

struct Abs {
  static constexpr std::string_view name = "abs";
  template <class V>
  static ValueAndSlope<V> apply(V x, V /*setting*/) {
    return LeakyRelu::apply(x, V(-1));
  }
};

struct Tanh {
  static constexpr std::string_view name = "tanh";
  static constexpr std::array slope_by_value{1, 0};
  template <class V>
  static ValueAndSlope<V> apply(V x, V /*setting*/) {
    const V y = rational_tanh(x);
    return {y, fnma(y, y, V(1))};
  }
};

struct HardTanh {
  static constexpr std::string_view name = "hard_tanh";
  template <class V>
  static ValueAndSlope<V> apply(V x, V /*setting*/) {
    return {select(x > 1, V(1), select(x < -1, V(-1), x)), select(abs(x) < 1, V(1), V(0))};
  }
};

struct Sigmoid {
  static constexpr std::string_view name = "sigmoid";
  static constexpr std::array slope_by_value{0, 1};
  template <class V>
  static ValueAndSlope<V> apply(V x, V /*setting*/ = V(0)) {
    const V y = logistic(x);
    return {y, fnma(y, y, y)};
  }
};

// log(1 + exp(x))
struct Softplus {
  static constexpr std::string_view name = "softplus";
  template <class V>
  static ValueAndSlope<V> apply(V x, V /*setting*/ = V(0)) {
    const V small = bounded_exp(-abs(x));
    return {select(x < 0, V(0), x) + bounded_log1p(small),
            select(x < 0, small, V(1)) / (1 + small)};
  }
};

// x above zero, setting * (exp(x) - 1) below.
struct Elu {
  static constexpr std::string_view name = "elu";
  template <class V>
  static ValueAndSlope<V> apply(V x, V setting) {
    // This may overflow above zero, where it is not used.
    const V below = setting * bounded_expm1(x);
    return {select(x <= 0, below, x), select(x <= 0, below + setting, V(1))};
  }
};

// Klambauer and others (2017): these constants keep a mean of 0 and a variance of 1.
struct Selu {
  static constexpr std::string_view name = "selu";
  template <class V>
  static ValueAndSlope<V> apply(V x, V /*setting*/) {
    const V scale = splat<V>(1.0507009873554805);
    const auto [value, slope] = Elu::apply(x, splat<V>(1.6732632423543772));
    return {scale * value, scale * slope};
  }
};

// x * Phi(x), with the exact normal distribution function.
struct Gelu {
  static constexpr std::string_view name = "gelu";
  template <class V>
  static ValueAndSlope<V> apply(V x, V /*setting*/) {
    const V scaled = x * splat<V>(1 / std::numbers::sqrt2);
    // erf is 1 to the last bit from 6 on, and its polynomials overflow far beyond that.
    const V gate = fma(erf(min(max(scaled, V(-8)), V(8))), V(0.5), V(0.5));
    const V density = bounded_exp(-scaled * scaled) * splat<V>(std::numbers::inv_sqrtpi);
    return {x * gate, fma(scaled, density, gate)};
  }
};

// GELU's tanh form: x * (1 + tanh(u)) / 2 = x * sigmoid(2 u), with u = sqrt(2 / pi) (x + c x^3).
struct GeluTanh {
  static constexpr std::string_view name = "gelu_tanh";
  template <class V>
  static ValueAndSlope<V> apply(V x, V /*setting*/) {
    constexpr double kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    constexpr double kCubic = kLinear * 0.044715;
    // Beyond these bounds the gate is 0 or 1.
    const V clamped = min(max(x, V(-30)), V(30));
    const V square = clamped * clamped;
    const auto [gate, gate_slope] =
        Sigmoid::apply(clamped * fma(square, splat<V>(kCubic), splat<V>(kLinear)));
    const V inner_slope = fma(square, splat<V>(3 * kCubic), splat<V>(kLinear));
    return {x * gate, fma(clamped * inner_slope, gate_slope, gate)};
  }
};

// x * sigmoid(x)
struct Silu {
  static constexpr std::string_view name = "silu";
  template <class V>
  static ValueAndSlope<V> apply(V x, V /*setting*/) {
    const auto [gate, gate_slope] = Sigmoid::apply(x);
    return {x * gate, fma(x, gate_slope, gate)};
  }
};

// x * tanh(softplus(x)). With e = exp(x) and n = e (e + 2), the gate is n / (n + 2).
struct Mish {
  static constexpr std::string_view name = "mish";
  template <class V>
  static ValueAndSlope<V> apply(V x, V /*setting*/) {
    const V capped = min(x, V(22));  // from here up the gate is 1 in double precision
    const V e = bounded_exp(capped);
    const V n = e * (e + 2);
    const V inverse = 1 / (n + 2);
    const V gate = n * inverse;
    return {x * gate, fma(capped, 4 * e * (e + 1) * inverse * inverse, gate)};
  }
};

struct Sin {
  static constexpr std::string_view name = "sin";
  template <class V>
  static ValueAndSlope<V> apply(V x, V /*setting*/) {
    const auto [sine, cosine] = sincos(x);
    return {sine, cosine};
  }
};

using Activations = Registry<Identity, Relu, LeakyRelu, Abs, Tanh, HardTanh, Sigmoid, Softplus, Elu,
                             Selu, Gelu, GeluTanh, Silu, Mish, Sin>;

}  // namespace fusemlp
