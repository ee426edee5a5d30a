// Row-major views and the buffers behind them.
//
// Every matrix pads its rows to whole cache lines, and the padding holds zeros. Kernels therefore
// work on whole vectors and need no edge cases along a row.
#pragma once

#include <vector>

#include "kernels/vector.hpp"

namespace fusemlp {

struct Range {
  Index begin = 0;
  Index end = 0;

  [[nodiscard]] Index size() const { return end - begin; }
  [[nodiscard]] bool empty() const { return end <= begin; }

  // At most `most` items, starting at `first`.
  [[nodiscard]] Range block(Index first, Index most) const {
    return {first, std::min(first + most, end)};
  }

  // One of `parts` near-equal pieces, cut at multiples of `grain`.
  [[nodiscard]] Range part(Index which, Index parts, Index grain = 1) const {
    if (parts == 1) return *this;
    const Index grains = ceil_div(size(), grain);
    const auto cut = [&](Index at) { return std::min(begin + grains * at / parts * grain, end); };
    return {cut(which), cut(which + 1)};
  }
};

template <class T>
struct Matrix {
  T* data = nullptr;
  Index stride = 0;

  [[nodiscard]] T* at(Index row, Index column = 0) const { return data + row * stride + column; }
  [[nodiscard]] Matrix from(Index row, Index column) const { return {at(row, column), stride}; }
};

template <class T>
constexpr Index kLineItems = kCacheLine / sizeof(T);

// An odd number of cache lines, so that a column spreads over all the sets of a cache.
template <class T>
constexpr Index padded_stride(Index width) {
  return (ceil_div(width, kLineItems<T>) | 1) * kLineItems<T>;
}

template <class T>
using Aligned = std::vector<T, xsimd::aligned_allocator<T, kCacheLine>>;

// A zeroed matrix that owns its memory. A spare line at the end lets a vector load start anywhere.
template <class T>
class Buffer : public Matrix<T> {
 public:
  Buffer(Index rows, Index width) : items_(rows * padded_stride<T>(width) + kLineItems<T>) {
    this->data = items_.data();
    this->stride = padded_stride<T>(width);
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

 private:
  Aligned<T> items_;
};

template <bool ToWrite, class T>
[[gnu::always_inline]] inline void prefetch(const T* items, Index count) {
  for (Index at = 0; at < count; at += kLineItems<T>)
    __builtin_prefetch(items + at, ToWrite ? 1 : 0);
}

// Calls body(row, column) for each vector of the given rows.
template <class T, class Body>
[[gnu::always_inline]] inline void for_each_vector(Range rows, Index width, const Body& body) {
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

}  // namespace fusemlp
