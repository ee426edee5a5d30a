// Rounds floats to integers, and packs neighbours along a product's depth into words.
#pragma once

#include <bit>
#include <limits>

#include "base/sums.hpp"
#include "kernels/integer_dots.hpp"

namespace fusemlp {

// A float below 2^22 to which this is added is rounded to a whole number, with ties to even. The
// low 16 bits of the sum are then that number's.
constexpr float kRounder = 0x1.8p23F;

// Writes round(item(i)) + offset for each of `count` items, and on to the end of their cache line.
template <class Integer, class Item>
[[gnu::always_inline]] inline void round_items(Index count, Word offset, Word* to,
                                               const Item& item) {
  constexpr Index kLine = kLineItems<float>;
  for (Index first = 0; first < count; first += kLine) {
    std::array<Integer, kLine> line;
#pragma omp simd
    for (Index i = 0; i < kLine; ++i) {
      line[i] = static_cast<Integer>(std::bit_cast<unsigned>(item(first + i) + kRounder) + offset);
    }
    std::memcpy(to + first * kBytes<Integer> / kBytes<Word>, line.data(), sizeof(line));
  }
}

// For each lane's vector of some depth, a factor that brings its length just below 2^15, and the
// inverse of that.
struct LengthFactors {
  // squares(shrink) returns the sums of the squares of the items, each times `shrink`.
  template <class Squares>
  [[gnu::always_inline]] LengthFactors(Index depth, const Squares& squares) {
    // Each square that was flushed to zero was less than the least normal float.
    const float flushed = static_cast<float>(depth) * std::numeric_limits<float>::min();
    const Vec<float> sums = squares(std::integral_constant<int, 1>{}) + flushed;
    // This leaves room for the rounding of the length, when one item is all of it.
    constexpr float kLength = 32760;
    factor = kLength / sqrt(sums);
    if (any(isinf(sums))) [[unlikely]] {
      constexpr float kShrink = 0x1p-80F;
      factor = select(isinf(sums), kLength * kShrink / sqrt(squares(kShrink)), factor);
    }
    // With only five bits, a factor almost never depends on the order in which squares were added.
    factor &= xsimd::bitwise_cast<float>(Vec<Word>(-(1 << 19)));
    step = 1 / factor;
  }

  Vec<float> factor;
  // This is NaN or infinite if an item is, and then so are all the sums that it multiplies.
  Vec<float> step;
};

// Rounds each row to 16 bits, in words of two neighbouring items.
inline void round_rows(Matrix<float> from, Index rows, Index depth, Matrix<Word> to, float* steps) {
  for (Index first = 0; first < rows; first += kLanes<float>) {
    const Index count = std::min(kLanes<float>, rows - first);
    std::array<float, kLanes<float>> lanes{};
    const LengthFactors found(depth, [&](auto shrink) {
      for (Index row = 0; row < count; ++row) {
        const float* items = from.at(first + row);
        lanes[row] = reduce_add(sum_terms<Vec<float>>(vectors_for<float>(depth), [&](Index i) {
          const Vec<float> item = load(items + i * kLanes<float>) * static_cast<float>(shrink);
          return item * item;
        }));
      }
      return load(lanes.data());
    });
    store(steps + first, found.step);
    store(lanes.data(), found.factor);
    for (Index row = 0; row < count; ++row) {
      const float* items = from.at(first + row);
      const float factor = lanes[row];
      round_items<std::int16_t>(depth, 0, to.at(first + row),
                                [=](Index i) { return items[i] * factor; });
    }
  }
}

// Rounds each of some vectors' columns to 16 bits, in words of two items from neighbouring rows.
template <int Vectors>
void round_some_columns(Matrix<float> from, Index depth, Matrix<Word> to, float* steps) {
  constexpr Index kWidth = Vectors * kLanes<float>;
  std::array<Vec<float>, Vectors> sums;
  sums.fill(Vec<float>(0));
  for (Index row = 0; row < depth; ++row) {
    // The rows lie too far apart for the processor's own prefetching.
#pragma GCC unroll 8
    for (Index at = 0; at < kWidth; at += kLineItems<float>)
      __builtin_prefetch(from.at(row + 8, at));
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      const Vec<float> item = load(from.at(row, v * kLanes<float>));
      sums[v] = fma(item, item, sums[v]);
    }
  }
  std::array<Vec<float>, Vectors> factors;
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) {
    const LengthFactors found(depth, [&]<class Shrink>(Shrink shrink) {
      if constexpr (!std::is_same_v<Shrink, float>) return sums[v];
      return sum_terms<Vec<float>>(depth, [&](Index row) {
        const Vec<float> item = load(from.at(row, v * kLanes<float>)) * static_cast<float>(shrink);
        return item * item;
      });
    });
    factors[v] = found.factor;
    store(steps + v * kLanes<float>, found.step);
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
