// Functions of the caller's own arrays, whose rows have no padding. They work in place.
#pragma once

#include "base/range.hpp"

namespace fusemlp {

template <class T>
void softplus_in_place(T* items, Index count);

template <class T>
void log_softmax_in_place(T* items, Index rows, Index width);

}  // namespace fusemlp
