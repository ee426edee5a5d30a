// Copies rows of the caller's data into a batch.
#pragma once

#include "kernels/sparse.hpp"

namespace fusemlp {

// Fills the rows of `to` from the selected rows. Returns whether all that it read was finite.
// Python has checked sparse values.
template <class T>
bool gather(const Source& source, Selection selection, Range rows, Matrix<T> to);

}  // namespace fusemlp
