// Products and functions of Taylor polynomials, on vectors. base/taylor_table.hpp explains them.
#pragma once

#include <span>
#include <string_view>

#include "base/taylor_table.hpp"
#include "kernels/vector.hpp"

namespace fusemlp {

// Returns the sum of left(i) right(j) over the pairs, which are those of one term of a table.
template <class Left, class Right>
[[gnu::always_inline]] inline auto sum_of_products(std::span<const TaylorTable::Pair> pairs,
                                                   const Left& left, const Right& right) {
  auto sum = left(pairs[0].left) * right(pairs[0].right);
  for (const auto [i, j] : pairs.subspan(1)) sum = fma(left(i), right(j), sum);
  return sum;
}

// Returns a function that loads one vector of each term of the polynomial that starts at `first`.
template <class T>
[[gnu::always_inline]] inline auto terms_at(Matrix<T> matrix, Index first, Index column) {
  return [from = matrix.from(first, column)](Index term) { return load(from.at(term)); };
}

// Applies a function of one number to polynomials. Its name is that of an activation, or "exp",
// "reciprocal" or "inverse_root".
template <class T>
class TaylorFunction {
 public:
  TaylorFunction(std::string_view name, T setting, const TaylorTable& table);

  // For each vector of `width` columns, x(term, column) loads a term of the argument, and
  // put(term, column, value, slope) gets that term of f(x) and of f'(x). The terms come in
  // descending order, so a value may be stored over its argument.
  template <class Load, class Put>
  [[gnu::always_inline, gnu::flatten]] void apply(Index width, const Load& x,
                                                  const Put& put) const {
    std::array<Series, kStrip> series;
    for (Index first = 0; first < width; first += kStrip * kLanes<T>) {
      const Index count = std::min(vectors_for<T>(width - first), kStrip);
      const auto column = [first](Index i) { return first + i * kLanes<T>; };
      for (Index i = 0; i < count; ++i) series[i].value[0] = x(0, column(i));
      expand_({series.data(), static_cast<std::size_t>(count)}, setting_);
      for (Index term = table_.size() - 1; term > 0; --term) {
        const std::span powers = table_[term].powers;
        for (Index i = 0; i < count; ++i) {
          const Vec<T> linear = x(term, column(i));
          Vec<T> value = series[i].value[1] * linear;
          Vec<T> slope = series[i].slope[1] * linear;
          for (const auto& [factors, times] : powers) {
            Vec<T> product(static_cast<T>(times));
            for (const Index factor : factors) product *= x(factor, column(i));
            value = fma(series[i].value[factors.size()], product, value);
            slope = fma(series[i].slope[factors.size()], product, slope);
          }
          put(term, column(i), value, slope);
        }
      }
      for (Index i = 0; i < count; ++i) put(0, column(i), series[i].value[0], series[i].slope[0]);
    }
  }

 private:
  // The vectors whose series are found in one call, so that their latencies overlap.
  static constexpr Index kStrip = 8;

  // The Taylor coefficients of f and of f' at a point.
  struct Series {
    std::array<Vec<T>, kMostOrder + 1> value;
    std::array<Vec<T>, kMostOrder + 1> slope;
  };

  // Fills each series, whose first value holds its point on entry.
  template <class Function, int Order>
  static void expand(std::span<Series> all, T setting);

  const TaylorTable& table_;
  T setting_;
  void (*expand_)(std::span<Series>, T) = nullptr;
};

}  // namespace fusemlp
