// A number that carries its Taylor series in one variable. An activation that is applied to it
// gives its own derivatives of every order.
#pragma once

#include "kernels/exponentials.hpp"

namespace fusemlp {

// The coefficients up to the power `Order`, each a SIMD vector. Comparisons read the first alone.
template <class V, int Order>
struct TaylorNumber {
  using value_type = typename V::value_type;
  using Mask = typename V::batch_bool_type;
  using Number = TaylorNumber;

  std::array<V, Order + 1> c;

  explicit TaylorNumber(V constant) {
    c.fill(V(0));
    c[0] = constant;
  }
  // NOLINTNEXTLINE(google-explicit-constructor): formulas mix numbers and literals
  TaylorNumber(double constant) : TaylorNumber(splat<V>(constant)) {}

  // Returns the number whose coefficient k is coefficient(k, the result so far).
  template <class Coefficient>
  static Number by_degree(const Coefficient& coefficient) {
    Number result(0);
#pragma GCC unroll 8
    for (int k = 0; k <= Order; ++k) result.c[k] = coefficient(k, result);
    return result;
  }

  // Returns f(*this), given its value and f' in terms of f. Each coefficient of the result follows
  // from the lower ones, since its derivative is f' times that of this number.
  template <class Derivative>
  [[nodiscard]] Number chained(V value, const Derivative& derivative) const {
    return by_degree([&](int k, const Number& result) {
      if (k == 0) return value;
      const Number slope = derivative(result);
      V sum = c[k] * slope.c[0];
#pragma GCC unroll 8
      for (int j = 1; j < k; ++j) sum = fma(c[j] * splat<V>(1.0 * j / k), slope.c[k - j], sum);
      return sum;
    });
  }

  friend Number operator+(const Number& a, const Number& b) {
    return by_degree([&](int k, const Number&) { return a.c[k] + b.c[k]; });
  }
  friend Number operator-(const Number& a, const Number& b) {
    return by_degree([&](int k, const Number&) { return a.c[k] - b.c[k]; });
  }
  friend Number operator-(const Number& a) { return 0 - a; }
  friend Number operator*(const Number& a, const Number& b) {
    return by_degree([&](int k, const Number&) {
      V sum = a.c[0] * b.c[k];
#pragma GCC unroll 8
      for (int j = 1; j <= k; ++j) sum = fma(a.c[j], b.c[k - j], sum);
      return sum;
    });
  }
  friend Number operator/(const Number& a, const Number& b) {
    const V inverse = 1 / b.c[0];
    return by_degree([&](int k, const Number& result) {
      V rest = a.c[k];
#pragma GCC unroll 8
      for (int j = 0; j < k; ++j) rest = fnma(result.c[j], b.c[k - j], rest);
      return rest * inverse;
    });
  }
  friend Number fma(const Number& a, const Number& b, const Number& c) { return a * b + c; }
  friend Number fnma(const Number& a, const Number& b, const Number& c) { return c - a * b; }

  friend Mask operator<(const Number& a, const Number& b) { return a.c[0] < b.c[0]; }
  friend Mask operator>(const Number& a, const Number& b) { return b < a; }
  friend Mask operator<=(const Number& a, const Number& b) { return a.c[0] <= b.c[0]; }
  friend Number select(Mask mask, const Number& a, const Number& b) {
    return by_degree([&](int k, const Number&) { return select(mask, a.c[k], b.c[k]); });
  }
  friend Number abs(const Number& x) { return select(x < 0, -x, x); }
  friend Number min(const Number& x, const Number& most) { return select(x > most, most, x); }
  friend Number max(const Number& x, const Number& least) { return select(x < least, least, x); }

  friend Number exp(const Number& x) {
    return x.chained(exp(x.c[0]), [](const Number& y) { return y; });
  }
  friend Number bounded_exp(const Number& x) {
    return x.chained(bounded_exp(x.c[0]), [](const Number& y) { return y; });
  }
  friend Number bounded_expm1(const Number& x) {
    return x.chained(bounded_expm1(x.c[0]), [](const Number& y) { return y + 1; });
  }
  friend Number bounded_log1p(const Number& x) {
    return x.chained(bounded_log1p(x.c[0]), [&](const Number&) { return 1 / (1 + x); });
  }
  friend Number logistic(const Number& x) {
    return x.chained(logistic(x.c[0]), [](const Number& y) { return y - y * y; });
  }
  friend Number rational_tanh(const Number& x) {
    return x.chained(rational_tanh(x.c[0]), [](const Number& y) { return 1 - y * y; });
  }
  friend Number sqrt(const Number& x) {
    return x.chained(sqrt(x.c[0]), [](const Number& y) { return 0.5 / y; });
  }
  friend Number erf(const Number& x) {
    const Number slope = 2 * std::numbers::inv_sqrtpi * bounded_exp(-x * x);
    return x.chained(erf(x.c[0]), [&](const Number&) { return slope; });
  }
  friend std::pair<Number, Number> sincos(const Number& x) {
    const std::pair<V, V> values = sincos(x.c[0]);
    const auto cosine_of = [&](const Number& sine) {
      return x.chained(values.second, [&](const Number&) { return -sine; });
    };
    const Number sine = x.chained(values.first, cosine_of);
    return {sine, cosine_of(sine)};
  }
};

}  // namespace fusemlp
