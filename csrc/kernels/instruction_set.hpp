// Functions through which code that is compiled once uses the instruction set that it is linked
// with.
#pragma once

#include "base/range.hpp"

namespace fusemlp {

Index vector_bytes();

// Says whether all the items are finite. They must fill whole cache lines.
template <class T>
bool all_finite(const T* items, Index count);

// Sums the squares of items that fill whole cache lines. The sum is NaN or infinite if an item is.
template <class T>
double squared_norm(const T* items, Index count);

// Moves finite items that fill whole cache lines a share of the way to finite goals. Each result
// lies between its item and its goal, so none overflows.
template <class T>
void blend(T* items, const T* goals, Index count, T share);

// Does multiply-adds as fast as the core can, for benchmarks to compare against. Returns how many
// floating-point operations they were.
double spin_multiply_adds(Index rounds);

}  // namespace fusemlp
