// BFGS's rank-two update, and L-BFGS's two-loop recursion.
#include "optim/curvature.hpp"

#include <vector>

#include "base/sums.hpp"
#include "kernels/vector.hpp"

namespace fusemlp {
namespace {

using Doubles = Vec<double>;

// Reads and writes one item as a vector's first lane, for the end of an array that has no padding.
struct OneLane {
  static Doubles read(const double* from) { return first_lanes(Doubles(*from), 1, 0.0); }
  static void write(double* to, Doubles value) { *to = value.first(); }
};

struct AllLanes {
  static Doubles read(const double* from) { return load(from); }
  static void write(double* to, Doubles value) { store(to, value); }
};

// Sums term(lanes, i) over an array of `size` items, where `lanes` is AllLanes or OneLane.
template <class Term>
[[gnu::always_inline, gnu::flatten]] inline double sum_over(Index size, const Term& term) {
  const Index vectors = size / kLanes<double>;
  auto sum =
      sum_terms<Doubles>(vectors, [&](Index i) { return term(AllLanes{}, i * kLanes<double>); });
  for (Index i = vectors * kLanes<double>; i < size; ++i) sum += term(OneLane{}, i);
  return reduce_add(sum);
}

double inner(const double* left, const double* right, Index size) {
  return sum_over(
      size, [=](auto lanes, Index i) { return lanes.read(left + i) * lanes.read(right + i); });
}

}  // namespace

void change_and_multiply(double* matrix, Index size, const RankTwoChange* change,
                         const double* vector, double* result, const Threads& threads) {
  const Index cycles = size * vectors_for<double>(size) * machine::kPlainVector;
  run_team(threads.for_work(cycles, machine::kCallCyclesPerThread), threads, [&](Worker& worker) {
    const Range mine = worker.part_of({0, size}, kLineItems<double>);
    for (Index row = mine.begin; row < mine.end; ++row) {
      double* items = matrix + row * size;
      if (change == nullptr) {
        result[row] = inner(items, vector, size);
        continue;
      }
      const RankTwoChange own = *change;
      const Doubles by_right(own.left[row]);
      const Doubles by_left(own.right[row]);
      result[row] = sum_over(size, [=](auto lanes, Index i) {
        // The two products are rounded separately, so that the matrix stays exactly symmetric.
        const Doubles added =
            by_right * lanes.read(own.right + i) + by_left * lanes.read(own.left + i);
        const Doubles item = fma(lanes.read(items + i), Doubles(own.scale), added);
        lanes.write(items + i, item);
        return item * lanes.read(vector + i);
      });
    }
  });
}

void multiply_by_pairs(std::span<const CurvaturePair> pairs, Index size, double* vector) {
  if (pairs.empty()) return;
  const auto add = [=](double keep, double factor, const double* terms) {
#pragma omp simd
    for (Index i = 0; i < size; ++i) vector[i] = keep * vector[i] + factor * terms[i];
  };
  std::vector<double> curvatures(pairs.size());
  std::vector<double> shares(pairs.size());
  for (std::size_t k = pairs.size(); k-- > 0;) {
    curvatures[k] = inner(pairs[k].step, pairs[k].gradient_change, size);
    shares[k] = inner(pairs[k].step, vector, size) / curvatures[k];
    add(1, -shares[k], pairs[k].gradient_change);
  }
  add(curvatures.back() / inner(pairs.back().gradient_change, pairs.back().gradient_change, size),
      0, pairs.back().gradient_change);
  for (std::size_t k = 0; k < pairs.size(); ++k) {
    add(1, shares[k] - inner(pairs[k].gradient_change, vector, size) / curvatures[k],
        pairs[k].step);
  }
}

}  // namespace fusemlp
