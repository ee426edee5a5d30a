// What code that is compiled once may ask of the instruction set that it is linked with.
#pragma once

#include "base/range.hpp"

namespace fusemlp {

Index vector_bytes();

// `count` is a whole number of cache lines.
template <class T>
bool all_finite(const T* items, Index count);

// `count` is a whole number of cache lines. The sum is NaN or infinite if an item is.
template <class T>
double squared_norm(const T* items, Index count);

// Does multiply-adds as fast as the core can, for benchmarks to compare against. Returns how many
// floating-point operations they were.
double spin_multiply_adds(Index rounds);

}  // namespace fusemlp
