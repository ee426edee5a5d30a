// Rounds floats to integers, and packs neighbours along a product's depth into words.
#pragma once

#include <bit>
#include <functional>
#include <limits>

#include "kernels/integer_dots.hpp"
#include "kernels/squares.hpp"

namespace fusemlp {

// A float below 2^22 to which this is added is rounded to a whole number, with ties to even. The
// low 16 bits of the sum are then that number's.
constexpr float kRounder = 0x1.8p23F;

// Writes round(items(i)) + offset, for the vector of items that starts at each i below `count`.
template <class Integer, class Items>
[[gnu::always_inline]] inline void round_items(Index count, Word offset, Word* words,
                                               const Items& items) {
  auto* to = reinterpret_cast<Integer*>(words);
#pragma GCC unroll 2
  for (Index at = 0; at < count; at += kLanes<float>) {
    store_low_bits<Integer>(xsimd::bitwise_cast<Word>(items(at) + kRounder) + offset, to + at);
  }
}

// The sum of the squares, and the largest magnitude, of the items that each lane has seen.
struct Magnitudes {
  Vec<float> squares{0};
  Vec<float> largest{0};

  [[gnu::always_inline]] void add(Vec<float> items) {
    squares = fma(items, items, squares);
    largest = max(largest, abs(items));
  }

  // Returns the factors that bring the length of each lane's `count` items just below 2^15, unless
  // an item would then reach 2^14, which would leave Winograd's sums no room. A factor is NaN or
  // zero if an item is not finite, and so no sum that is divided by it is finite.
  [[nodiscard]] Vec<float> factors(Index count) const {
    constexpr float kTiny = std::numeric_limits<float>::min();
    // Each square that was flushed to zero was less than kTiny.
    Vec<float> length = exact_root(squares + static_cast<float>(count) * kTiny);
    // This bound serves if the squares have left the range of a float.
    const Vec<float> bound =
        max(largest, Vec<float>(0x1p-100F)) * std::sqrt(static_cast<float>(count));
    length = select(bound < length, bound, length);
    length = select(length < 2 * largest, 2 * largest, length);
    // With only five bits, a factor almost never depends on the order in which squares were added.
    return exact_quotient(32760, length) & xsimd::bitwise_cast<float>(Vec<Word>(-(1 << 19)));
  }
};

// Rounds each row to 16 bits, in words of two neighbouring items.
inline void round_rows(Matrix<float> from, Index rows, Index depth, Matrix<Word> to, float* steps) {
  for (Index first = 0; first < rows; first += kLanes<float>) {
    const Index count = std::min(kLanes<float>, rows - first);
    Square<float> squares;
    Square<float> largest;
    for (Index row = 0; row < kLanes<float>; ++row) {
      squares[row] = largest[row] = Vec<float>(0);
      if (row >= count) continue;
      const float* items = from.at(first + row);
      Magnitudes even;
      Magnitudes odd;
      Index at = 0;
      for (; at + kLanes<float> < depth; at += 2 * kLanes<float>) {
        even.add(load(items + at));
        odd.add(load(items + at + kLanes<float>));
      }
      if (at < depth) even.add(load(items + at));
      squares[row] = even.squares + odd.squares;
      largest[row] = max(even.largest, odd.largest);
    }
    std::array<float, kLanes<float>> factors;
    const Magnitudes by_row{reduce_each<float>(squares, std::plus{}),
                            reduce_each<float>(largest, [](auto x, auto y) { return max(x, y); })};
    store(factors.data(), by_row.factors(depth));
    store(steps + first, exact_quotient(1, load(factors.data())));
    for (Index row = 0; row < count; ++row) {
      const float* items = from.at(first + row);
      const float factor = factors[row];
      round_items<std::int16_t>(depth, 0, to.at(first + row),
                                [=](Index i) { return load(items + i) * factor; });
    }
  }
}

// Rounds each of some vectors' columns to 16 bits, in words of two items from neighbouring rows.
template <int Vectors>
void round_some_columns(Matrix<float> from, Index depth, Matrix<Word> to, float* steps) {
  constexpr Index kWidth = Vectors * kLanes<float>;
  constexpr Index kRowsAhead = machine::kReadAhead / (2 * kCacheLine);
  std::array<Magnitudes, Vectors> magnitudes;
  for (Index row = 0; row < depth; ++row) {
    // The rows lie too far apart for the processor's own prefetching.
#pragma GCC unroll 8
    for (Index at = 0; at < kWidth; at += kLineItems<float>)
      __builtin_prefetch(from.at(row + kRowsAhead, at));
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) magnitudes[v].add(load(from.at(row, v * kLanes<float>)));
  }
  std::array<Vec<float>, Vectors> factors;
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) {
    factors[v] = magnitudes[v].factors(depth);
    store(steps + v * kLanes<float>, exact_quotient(1, factors[v]));
  }
  using Unsigned = std::make_unsigned_t<Word>;
  const auto rounded = [&](Index row, int v) {
    const Vec<float> item = load(from.at(row, v * kLanes<float>));
    return xsimd::bitwise_cast<Unsigned>(item * factors[v] + kRounder);
  };
  const auto store_words = [&](Index row, int v, Vec<Unsigned> words) {
    store(to.at(row / 2, v * kLanes<Word>), xsimd::bitwise_cast<Word>(words));
  };
  Index row = 0;
  for (; row + 1 < depth; row += 2) {
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      store_words(row, v, (rounded(row, v) & 0xFFFFU) | rounded(row + 1, v) << 16);
    }
  }
  for (int v = 0; v < Vectors && row < depth; ++v) store_words(row, v, rounded(row, v) & 0xFFFFU);
}

// Rounds each column to 16 bits, in words of two items from neighbouring rows.
inline void round_columns(Matrix<float> from, Index depth, Index columns, Matrix<Word> to,
                          float* steps) {
  constexpr int kVectors = kHas32Registers ? 8 : 6;
  for (Index first = 0; first < columns; first += kVectors * kLanes<float>) {
    with_constant<kVectors>(vectors_for<float>(columns - first), [&](auto vectors) {
      round_some_columns<vectors()>(from.from(0, first), depth, to.from(0, first), steps + first);
    });
  }
}

}  // namespace fusemlp
