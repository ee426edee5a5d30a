// Transposes or reduces, in registers, a square of as many vectors as a vector has lanes.
#pragma once

#include "kernels/vector.hpp"

namespace fusemlp {

template <class T>
using Square = std::array<Vec<T>, kLanes<T>>;

// Lane numbers for one half of a swap of the off-diagonal Size x Size blocks of two vectors.
// The bottom vector is the first operand: xsimd 14.1 mistakes the mirrored pattern for a zip.
template <std::size_t Size, bool Upper>
struct BlockSwap {
  static constexpr std::size_t get(std::size_t lane, std::size_t lanes) {
    return ((lane & Size) != 0 ? lane - Size : lanes + lane) + (Upper ? Size : 0);
  }
};

template <std::size_t Size, class T>
[[gnu::always_inline]] inline void swap_blocks(Vec<T>& top, Vec<T>& bottom) {
  using Lane = xsimd::as_unsigned_integer_t<T>;
  const Vec<T> first =
      shuffle(bottom, top, xsimd::make_batch_constant<Lane, BlockSwap<Size, false>, Arch>());
  bottom = shuffle(bottom, top, xsimd::make_batch_constant<Lane, BlockSwap<Size, true>, Arch>());
  top = first;
}

template <class T, std::size_t Size = kLanes<T> / 2>
[[gnu::always_inline]] inline void transpose_square(Square<T>& square) {
#pragma GCC unroll 16
  for (std::size_t row = 0; row < square.size(); ++row) {
    if ((row & Size) == 0) swap_blocks<Size, T>(square[row], square[row + Size]);
  }
  if constexpr (Size > 1) transpose_square<T, Size / 2>(square);
}

// Returns a vector whose lane i combines all the lanes of square[i], which it overwrites.
template <class T, std::size_t Size = kLanes<T> / 2, class Combine>
[[gnu::always_inline]] inline Vec<T> reduce_each(Square<T>& square, const Combine& combine) {
#pragma GCC unroll 16
  for (std::size_t row = 0; row < Size; ++row) {
    swap_blocks<Size, T>(square[row], square[row + Size]);
    square[row] = combine(square[row], square[row + Size]);
  }
  if constexpr (Size > 1) return reduce_each<T, Size / 2>(square, combine);
  return square[0];
}

}  // namespace fusemlp
