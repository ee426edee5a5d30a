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

// Stores the like sums for `Count` adjacent vectors, of polynomials that have a row for each term.
template <int Count, class T>
[[gnu::always_inline]] inline void store_products(std::span<const TaylorTable::Pair> pairs,
                                                  Matrix<T> left, Matrix<T> right, T* to) {
  std::array<Vec<T>, Count> sums;
#pragma GCC unroll 8
  for (Vec<T>& sum : sums) sum = Vec<T>(0);
  for (const auto [i, j] : pairs) {
#pragma GCC unroll 8
    for (int k = 0; k < Count; ++k)
      sums[k] = fma(load(left.at(i, k * kLanes<T>)), load(right.at(j, k * kLanes<T>)), sums[k]);
  }
#pragma GCC unroll 8
  for (int k = 0; k < Count; ++k) store(to + k * kLanes<T>, sums[k]);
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

  // Works on the polynomials that have these `rows`. For each vector of `width` columns,
  // x(row, column, is_value) loads a term of the argument, and put(row, column, is_value, value,
  // slope) gets that term of f(x) and of f'(x). The terms come in descending order, so a value may
  // be stored over its argument.
  template <class Load, class Put>
  [[gnu::always_inline, gnu::flatten]] void apply(Range rows, Index width, const Load& x,
                                                  const Put& put) const {
    std::array<Series, kStrip> all;
    for (Index first = rows.begin, column = 0; first < rows.end;) {
      std::size_t count = 0;
      for (; count < kStrip && first < rows.end; ++count) {
        all[count].first = first;
        all[count].column = column;
        all[count].value[0] = x(first, column, true);
        column += kLanes<T>;
        if (column >= width) first += table_.size(), column = 0;
      }
      const std::span strip(all.data(), count);
      expand_(strip, setting_);
      for (Index term = table_.size() - 1; term > 0; --term) compose(strip, term, x, put);
      for (const Series& at : strip) put(at.first, at.column, true, at.value[0], at.slope[0]);
    }
  }

 private:
  // The vectors whose series are found in one call, so that their latencies overlap.
  static constexpr std::size_t kStrip = 16;

  // The Taylor coefficients of f and of f' at a point.
  struct Series {
    std::array<Vec<T>, kMostOrder + 1> value;
    std::array<Vec<T>, kMostOrder + 1> slope;
    // The point's polynomial starts at this row.
    Index first;
    Index column;
  };

  // Puts one term of each result of a strip. Terms of the first two orders have loops of their own.
  template <class Load, class Put>
  [[gnu::always_inline]] void compose(std::span<const Series> strip, Index term, const Load& x,
                                      const Put& put) const {
    const auto with_powers = [&](const auto& for_each_power) {
      for (const Series& at : strip) {
        const auto of = [&](Index i) { return x(at.first + i, at.column, false); };
        Vec<T> value = at.value[1] * of(term);
        Vec<T> slope = at.slope[1] * of(term);
        for_each_power(of, [&](std::size_t degree, Vec<T> product) {
          value = fma(at.value[degree], product, value);
          slope = fma(at.slope[degree], product, slope);
        });
        put(at.first + term, at.column, false, value, slope);
      }
    };
    const std::span powers = table_[term].powers;
    if (powers.empty()) return with_powers([](const auto&, const auto&) {});
    if (table_[term].inputs.size() == 2) {
      const Vec<T> times(static_cast<T>(powers[0].count));
      const Index left = powers[0].factors[0];
      const Index right = powers[0].factors[1];
      return with_powers(
          [&](const auto& of, const auto& add) { add(2, times * of(left) * of(right)); });
    }
    with_powers([&](const auto& of, const auto& add) {
      for (const auto& [factors, times] : powers) {
        Vec<T> product(static_cast<T>(times));
        for (const Index factor : factors) product *= of(factor);
        add(factors.size(), product);
      }
    });
  }

  // Fills each series, whose first value holds its point on entry.
  template <class Function, int Order>
  static void expand(std::span<Series> all, T setting);

  const TaylorTable& table_;
  T setting_;
  void (*expand_)(std::span<Series>, T) = nullptr;
};

}  // namespace fusemlp
