// The functions that activations are made of, with no branch and as few operations as their ranges
// allow. Each is good to a few units in the last place, and passes a NaN on: xsimd's min() and
// max() keep one that is their first operand.
#pragma once

#include <limits>
#include <numbers>

#include "kernels/vector.hpp"

namespace fusemlp {

// A constant of any precision, in every lane.
template <class V>
[[gnu::always_inline]] inline V splat(double value) {
  return V(static_cast<typename V::value_type>(value));
}

// The coefficients of the polynomials, with the constant term first. Those of tanh are a minimax
// fit of the relative error, and the others are Chebyshev interpolants.
template <class T>
struct Series;

template <>
struct Series<float> {
  // (exp(r) - 1 - r) / r^2, for |r| up to log(2) / 2
  static constexpr std::array exp{0.5, 0.166665767, 0.0416665542, 0.00836323288, 0.00139262508};
  // (atanh(z) / z - 1) / z^2 in terms of z^2, for z up to 1 / 3
  static constexpr std::array atanh{0.333333202, 0.200037803, 0.141183099, 0.13425749};
  // tanh(x) / x as a ratio, in terms of x^2. Where tanh rounds to 1, the ratio passes 1 for good.
  static constexpr std::array tanh_numerator{1.0, 0.13377507, 0.00349129881, 2.05342231e-05,
                                             1.32430276e-08};
  static constexpr std::array tanh_denominator{1.0, 0.467108272, 0.0258609466, 0.000327843438,
                                               7.73253548e-07};
};

template <>
struct Series<double> {
  static constexpr std::array exp{0.5000000000000001,     0.16666666666666669,
                                  0.041666666666623824,   0.008333333333330039,
                                  0.0013888888917367081,  0.00019841269863171557,
                                  2.4801521057868204e-05, 2.7557268276905696e-06,
                                  2.7620201591031547e-07, 2.5100472505694996e-08};
  static constexpr std::array atanh{0.3333333333333333,  0.20000000000007292, 0.1428571428355438,
                                    0.11111111358713932, 0.09090894718066429, 0.07692785032479312,
                                    0.06657072104827468, 0.06000536404795356, 0.04400369243072337,
                                    0.08082022805971766};
  static constexpr std::array tanh_numerator{1.0,
                                             0.15180512390895448,
                                             0.00597467705684177,
                                             9.360149626195557e-05,
                                             6.830159387326029e-07,
                                             2.440192492438997e-09,
                                             4.1697102137470545e-12,
                                             3.0618471508645122e-15,
                                             7.406187759126375e-19,
                                             2.4974596826351278e-23};
  static constexpr std::array tanh_denominator{1.0,
                                               0.4851384572422872,
                                               0.03435416280427231,
                                               0.0008281154336336556,
                                               8.753387311274228e-06,
                                               4.462869307008799e-08,
                                               1.1109214896996538e-10,
                                               1.2698600473435666e-13,
                                               5.627181288286239e-17,
                                               6.215294782377853e-21};
};

// Evaluates a polynomial by Horner's rule on pairs of terms, which halves the latency.
// NOLINTBEGIN(readability-redundant-parentheses): it sees some in a template's reference argument
template <const auto& Terms, std::size_t First = 0, class V>
[[gnu::always_inline]] inline V polynomial(V x, V square) {
  constexpr double kEven = Terms[First];
  V pair = splat<V>(kEven);
  if constexpr (First + 1 < Terms.size()) {
    constexpr double kOdd = Terms[First + 1];
    pair = fma(x, splat<V>(kOdd), pair);
  }
  if constexpr (First + 2 < Terms.size()) {
    return fma(square, polynomial<Terms, First + 2>(x, square), pair);
  }
  return pair;
}
// NOLINTEND(readability-redundant-parentheses)

// exp(x) = scale (1 + rest). The scale is 0 at kLeast and infinite at kMost, between which x must
// lie.
template <class V>
struct Exponential {
  using T = typename V::value_type;
  using Limits = std::numeric_limits<T>;
  static constexpr T kLeast = (1 - Limits::max_exponent) * std::numbers::ln2_v<T>;
  static constexpr T kMost = Limits::max_exponent * std::numbers::ln2_v<T>;

  [[gnu::always_inline]] explicit Exponential(V x) {
    // Adding this rounds to a whole number, and leaves the biased exponent in the last bits.
    constexpr int kBits = Limits::digits - 1;
    const V rounder(T{1.5} * (std::int64_t{1} << kBits) + (Limits::max_exponent - 1));
    const V shifted = fma(x, splat<V>(std::numbers::log2e), rounder);
    // log(2) comes in two parts. The first is short enough that its product is exact.
    constexpr double kHigh = sizeof(T) == 4 ? 0x1.62ep-1 : 0x1.62e42feep-1;
    constexpr double kLow = 0x1.62e42feep-1 - kHigh + 1.9082149292705877e-10;
    const V whole = shifted - rounder;
    const V r = fnma(whole, splat<V>(kLow), fnma(whole, splat<V>(kHigh), x));
    const V square = r * r;
    rest = fma(square, polynomial<Series<T>::exp>(r, square), r);
    using Bits = xsimd::as_unsigned_integer_t<T>;
    scale = xsimd::bitwise_cast<T>(xsimd::bitwise_cast<Bits>(shifted) << kBits);
  }

  V scale;
  V rest;
};

// exp(x), for x up to 80.
template <class V>
[[gnu::always_inline]] inline V bounded_exp(V x) {
  const Exponential<V> power(max(x, V(Exponential<V>::kLeast)));
  return fma(power.scale, power.rest, power.scale);
}

// exp(x) - 1, for x up to 80.
template <class V>
[[gnu::always_inline]] inline V bounded_expm1(V x) {
  const Exponential<V> power(max(x, V(Exponential<V>::kLeast)));
  return fma(power.scale, power.rest, power.scale - 1);
}

// 1 / (1 + exp(-x))
template <class V>
[[gnu::always_inline]] inline V logistic(V x) {
  const Exponential<V> power(min(max(-x, V(Exponential<V>::kLeast)), V(Exponential<V>::kMost)));
  return 1 / fma(power.scale, 1 + power.rest, V(1));
}

template <class V>
[[gnu::always_inline]] inline V rational_tanh(V x) {
  using Terms = Series<typename V::value_type>;
  const V clamped = min(max(x, V(-40)), V(40));
  const V square = clamped * clamped;
  const V ratio = clamped * polynomial<Terms::tanh_numerator>(square, square * square) /
                  polynomial<Terms::tanh_denominator>(square, square * square);
  return min(max(ratio, V(-1)), V(1));
}

// log(1 + x) = 2 atanh(x / (2 + x)), for x from 0 to 1.
template <class V>
[[gnu::always_inline]] inline V bounded_log1p(V x) {
  const V z = x / (2 + x);
  const V square = z * z;
  const V series = polynomial<Series<typename V::value_type>::atanh>(square, square * square);
  return fma((z + z) * square, series, z + z);
}

}  // namespace fusemlp
