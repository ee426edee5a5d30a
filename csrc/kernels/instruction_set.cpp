// The vector loops that the engine calls from code that knows no instruction set.
#include "kernels/instruction_set.hpp"

#include "kernels/reductions.hpp"

namespace fusemlp {

Index vector_bytes() { return kVectorBytes; }

// x - x is zero unless x is NaN or infinite.
template <class T>
bool all_finite(const T* items, Index count) {
  return all(sum_terms<Vec<T>>(count / kLanes<T>, [&](Index i) {
               return load(items + i * kLanes<T>) - load(items + i * kLanes<T>);
             }) == 0);
}

template bool all_finite(const float*, Index);
template bool all_finite(const double*, Index);

template <class T>
double squared_norm(const T* items, Index count) {
  return sum_of_squares(items, count);
}

template double squared_norm(const float*, Index);
template double squared_norm(const double*, Index);

template <class T>
void blend(T* items, const T* goals, Index count, T share) {
  for (Index at = 0; at < count; at += kLanes<T>) {
    const Vec<T> old = load(items + at);
    const Vec<T> goal = load(goals + at);
    const Vec<T> moved = fma(Vec<T>(share), goal, fnma(Vec<T>(share), old, old));
    store(items + at, min(max(moved, min(old, goal)), max(old, goal)));
  }
}

template void blend(float*, const float*, Index, float);
template void blend(double*, const double*, Index, double);

double spin_multiply_adds(Index rounds) {
  constexpr int kSums = 12;
  volatile float kept = 0.5F;  // so that the compiler can neither fold the sums nor drop them
  const Vec<float> half(float{kept});
  std::array<Vec<float>, kSums> sums;
  for (int i = 0; i < kSums; ++i) sums[i] = half * static_cast<float>(i);
  for (Index round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Vec<float>& sum : sums) sum = fma(sum, half, half);
  }
#pragma GCC unroll 12
  for (const Vec<float>& sum : sums) kept = reduce_add(sum);
  return static_cast<double>(2 * kLanes<float> * kSums * rounds);
}

}  // namespace fusemlp
