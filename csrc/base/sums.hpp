// Sums in an order that does not depend on how threads share the work.
#pragma once

#include <array>

#include "base/range.hpp"

namespace fusemlp {

// A sum is made in this many chains, to hide the latency of an addition.
constexpr Index kChains = 4;

// The sum of term(i) for i in [0, count).
template <class Value, class Term>
[[gnu::always_inline, gnu::flatten]] inline Value sum_terms(Index count, const Term& term) {
  std::array sums{Value(0), Value(0), Value(0), Value(0)};
  Index i = 0;
  for (; i + kChains <= count; i += kChains) {
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) sums[chain] += term(i + chain);
  }
  for (; i < count; ++i) sums[0] += term(i);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// The chain to which sum_terms() adds term i.
constexpr Index chain_of(Index i, Index count) {
  return i < count / kChains * kChains ? i % kChains : 0;
}

}  // namespace fusemlp
