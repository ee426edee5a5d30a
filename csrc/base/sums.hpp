// Sums in an order that does not depend on how threads share the work.
#pragma once

#include <array>

#include "base/range.hpp"

namespace fusemlp {

// A sum is split into this many partial sums, to hide the latency of an addition.
constexpr Index kPartialSums = 4;

// The sum of term(i) for i in [0, count).
template <class Value, class Term>
[[gnu::always_inline, gnu::flatten]] inline Value sum_terms(Index count, const Term& term) {
  std::array sums{Value(0), Value(0), Value(0), Value(0)};
  Index i = 0;
  for (; i + kPartialSums <= count; i += kPartialSums) {
#pragma GCC unroll 4
    for (int which = 0; which < kPartialSums; ++which) sums[which] += term(i + which);
  }
  for (; i < count; ++i) sums[0] += term(i);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Returns the partial sum to which sum_terms() adds term i.
constexpr Index partial_sum_of(Index i, Index count) {
  return i < count / kPartialSums * kPartialSums ? i % kPartialSums : 0;
}

}  // namespace fusemlp
