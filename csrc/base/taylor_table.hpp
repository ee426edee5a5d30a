// The arithmetic of truncated Taylor polynomials in several inputs, as tables.
//
// To differentiate by its inputs, a network carries each point as several rows, which are the
// coefficients of a polynomial. The first row is the value. Each layer is then the usual formula in
// the arithmetic of those polynomials, so a matrix product treats all the rows alike.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "base/range.hpp"

namespace fusemlp {

// The inputs to differentiate by, in ascending order. {0, 0, 1} is the derivative twice by input 0
// and once by input 1, and also names the coefficient of x0^2 x1.
using MultiIndex = std::vector<Index>;

constexpr int kMostOrder = 4;

// The coefficients that a polynomial keeps, which are called its terms, and how they multiply.
class TaylorTable {
 public:
  // The numbers of two terms whose product is part of a sum.
  struct Pair {
    Index left;
    Index right;
  };

  // A product of two or more terms, which occurs `count` times in that power of a polynomial.
  struct Monomial {
    std::vector<Index> factors;
    double count;
  };

  struct Term {
    MultiIndex inputs;
    // This term of a b is the sum of a[left] b[right].
    std::vector<Pair> product;
    // If g is the gradient by a b, this term of the gradient by a is the sum of g[left] b[right].
    std::vector<Pair> transposed;
    // These make this term of the square and the higher powers of a polynomial without a constant.
    std::vector<Monomial> powers;
  };

  // Keeps the wanted terms, and those that they are computed from, in order of degree.
  explicit TaylorTable(const std::vector<MultiIndex>& wanted = {}) {
    std::set<std::pair<std::size_t, MultiIndex>> kept{{0, {}}};
    for (const MultiIndex& inputs : wanted) {
      for (const auto& split : splits(inputs)) kept.emplace(split.first.size(), split.first);
    }
    for (const auto& entry : kept) {
      numbers_[entry.second] = std::ssize(terms_);
      terms_.push_back({entry.second, {}, {}, {}});
    }
    for (Index number = 0; number < size(); ++number) add_sums(number);
  }

  [[nodiscard]] Index size() const { return std::ssize(terms_); }
  [[nodiscard]] Index order() const { return std::ssize(terms_.back().inputs); }
  const Term& operator[](Index number) const { return terms_[number]; }
  [[nodiscard]] Index number_of(const MultiIndex& inputs) const { return numbers_.at(inputs); }

  // A derivative is its coefficient times this product of factorials.
  static double factorials(const MultiIndex& inputs) {
    double product = 1;
    for (auto at = inputs.begin(); at != inputs.end(); ++at)
      product *= static_cast<double>(std::count(inputs.begin(), at + 1, *at));
    return product;
  }

 private:
  // Lists the distinct ways to write a term as the product of two.
  static std::set<std::pair<MultiIndex, MultiIndex>> splits(const MultiIndex& inputs) {
    std::set<std::pair<MultiIndex, MultiIndex>> found;
    for (std::size_t subset = 0; subset < std::size_t{1} << inputs.size(); ++subset) {
      std::pair<MultiIndex, MultiIndex> split;
      for (std::size_t i = 0; i < inputs.size(); ++i)
        ((subset >> i & 1U) != 0 ? split.first : split.second).push_back(inputs[i]);
      found.insert(split);
    }
    return found;
  }

  // Fills in the sums that involve a term. Those of lower degrees must be complete.
  void add_sums(Index number) {
    std::map<std::vector<Index>, double> counts;
    for (const auto& split : splits(terms_[number].inputs)) {
      const Index left = number_of(split.first);
      const Index right = number_of(split.second);
      terms_[number].product.push_back({left, right});
      terms_[left].transposed.push_back({number, right});
      if (left == 0 || right == 0) continue;
      std::vector<Monomial> rests = terms_[right].powers;
      rests.push_back({{right}, 1});
      for (Monomial& rest : rests) {
        rest.factors.insert(std::ranges::lower_bound(rest.factors, left), left);
        counts[rest.factors] += rest.count;
      }
    }
    for (const auto& [factors, count] : counts) terms_[number].powers.push_back({factors, count});
  }

  std::vector<Term> terms_;
  std::map<MultiIndex, Index> numbers_;
};

}  // namespace fusemlp
