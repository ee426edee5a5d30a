// Measures the multiply-add limit of the cores, for benchmarks to compare against.
#pragma once

#include "engine/team.hpp"

namespace fusemlp {

// Floating-point operations a second, over all the threads.
template <class T>
double multiply_add_rate(Index threads, Index rounds) {
  constexpr int kChains = 12;
  std::vector<T> totals(threads);
  const double start = seconds_now();
  run_team(threads, [&](Worker& worker) {
    const Vec<T> half(totals[worker.rank] + T{0.5});
    std::array<Vec<T>, kChains> sums;
    for (int i = 0; i < kChains; ++i) sums[i] = half * static_cast<T>(i);
    for (Index round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
      for (Vec<T>& sum : sums) sum = fma(sum, half, half);
    }
#pragma GCC unroll 12
    for (const Vec<T>& sum : sums) totals[worker.rank] += reduce_add(sum);
  });
  return static_cast<double>(2 * kLanes<T> * kChains * rounds * threads) / (seconds_now() - start);
}

}  // namespace fusemlp
