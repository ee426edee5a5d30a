// The SIMD vector type, and the one table of sizes that depends on the instruction set.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <type_traits>
#include <utility>
#include <xsimd/xsimd.hpp>

#include "base/matrix.hpp"

namespace fusemlp {

#ifdef FUSEMLP_EMULATED_BITS
using Arch = xsimd::emulated<FUSEMLP_EMULATED_BITS>;
#else
using Arch = xsimd::default_arch;
#endif

template <class T>
using Vec = xsimd::batch<T, Arch>;

template <class T>
constexpr Index kLanes = Vec<T>::size;

constexpr Index kVectorBytes = kLanes<float> * sizeof(float);
constexpr bool kHas32Registers = kVectorBytes == 64 || std::is_base_of_v<xsimd::neon64, Arch>;

// Says whether the processor's estimate of 1 / sqrt(x) is good enough for one Newton step to
// refine.
constexpr bool kHasGoodEstimates =
    std::is_base_of_v<xsimd::avx, Arch> || std::is_base_of_v<xsimd::avx512f, Arch>;

// These are the rows of a dense tile that is 1, 2, ... vectors wide. 6 x 4 sums, 4 weight vectors
// and 1 broadcast fill 29 of 32 registers; 6 x 2 sums fill 15 of 16. Narrower tiles are taller,
// because two multiply-add units with a latency of 4 cycles need 8 independent sums.
constexpr std::array<int, 4> kTileRows =
    kHas32Registers ? std::array{8, 8, 8, 6} : std::array{8, 6, 0, 0};
constexpr int kTileVectors = kHas32Registers ? 4 : 2;

// The kernel that skips zeros works on one row, so its independent sums, of which 8 keep both units
// busy, lie side by side. Narrow vectors allow more, until their 64 rows of B fill most of L1.
constexpr int kRowVectors = kVectorBytes == 64 ? 8 : 13;

// A tile of dot products holds rows x columns sums and one vector for each column.
constexpr int kDotRows = kHas32Registers ? 4 : 2;
constexpr int kDotColumns = 4;

template <class T>
constexpr Index vectors_for(Index width) {
  return ceil_div(width, kLanes<T>);
}

template <class T>
[[gnu::always_inline]] inline Vec<T> load(const T* from) {
  return Vec<T>::load_unaligned(from);
}

template <class T>
[[gnu::always_inline]] inline void store(T* to, Vec<T> value) {
  value.store_unaligned(to);
}

// Returns 0, 1, 2, ... across the lanes.
template <class T>
[[gnu::always_inline]] inline Vec<T> lane_numbers() {
  return []<std::size_t... Lane>(std::index_sequence<Lane...>) {
    return Vec<T>(static_cast<T>(Lane)...);
  }(std::make_index_sequence<kLanes<T>>{});
}

// The first `count` lanes of `value`, and `fill` in the rest.
template <class T>
[[gnu::always_inline]] inline Vec<T> first_lanes(Vec<T> value, Index count, T fill = 0) {
  if (count >= kLanes<T>) return value;
  return select(lane_numbers<T>() < static_cast<T>(count), value, Vec<T>(fill));
}

// a * b + c, rounded as one lane of a vector multiply-add is.
template <class T>
T lane_fma(T a, T b, T c) {
  return fma(Vec<T>(a), Vec<T>(b), Vec<T>(c)).first();
}

// Calls body(row, column) for each vector of the given rows. A body that captures its matrices by
// value keeps them in registers, since no vector store can then alias them.
template <class T, class Body>
[[gnu::always_inline, gnu::flatten]] inline void for_each_vector(Range rows, Index width,
                                                                 const Body& body) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (Index column = 0; column < width; column += kLanes<T>) body(row, column);
  }
}

template <class T>
void copy_rows(Matrix<T> from, Range rows, Index width, Matrix<T> to) {
  for_each_vector<T>(rows, width, [&](Index row, Index column) {
    store(to.at(row, column), load(from.at(row, column)));
  });
}

// Calls body(std::integral_constant<int, count>) for a run-time count in 1..Most.
template <int Most, class Body>
[[gnu::always_inline]] inline void with_constant(Index count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

}  // namespace fusemlp
