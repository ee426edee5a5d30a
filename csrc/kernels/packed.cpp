// Softplus and log-softmax, with care not to read or write past the end of an unpadded array.
#include "kernels/packed.hpp"

#include "kernels/activations.hpp"

namespace fusemlp {

template <class T>
void softplus_in_place(T* items, Index count) {
  const auto apply = [](T* at) { store(at, Softplus::apply(load(at)).value); };
  Index first = 0;
  for (; first + kLanes<T> <= count; first += kLanes<T>) apply(items + first);
  std::array<T, kLanes<T>> last{};
  std::copy(items + first, items + count, last.begin());
  apply(last.data());
  std::copy_n(last.begin(), count - first, items + first);
}

template <class T>
void log_softmax_in_place(T* items, Index rows, Index width) {
  constexpr T kNothing = -std::numeric_limits<T>::infinity();
  const Index whole = width / kLanes<T> * kLanes<T>;
  const T* end = items + rows * width;
  for (T* row = items; row < end; row += width) {
    std::array<T, kLanes<T>> lanes{};
    const bool reads_on = end - (row + whole) >= kLanes<T>;
    if (!reads_on) std::copy(row + whole, row + width, lanes.begin());
    const Vec<T> last =
        first_lanes(load(reads_on ? row + whole : lanes.data()), width - whole, kNothing);
    Vec<T> tops = last;
    for (Index at = 0; at < whole; at += kLanes<T>) tops = max(tops, load(row + at));
    const T top = reduce_max(tops);
    Vec<T> total = bounded_exp(last - top);
    for (Index at = 0; at < whole; at += kLanes<T>) total += bounded_exp(load(row + at) - top);
    const T rest = std::log(reduce_add(total));
#pragma omp simd
    for (Index at = 0; at < width; ++at) row[at] = row[at] - top - rest;
  }
}

template void softplus_in_place(float*, Index);
template void softplus_in_place(double*, Index);
template void log_softmax_in_place(float*, Index, Index);
template void log_softmax_in_place(double*, Index, Index);

}  // namespace fusemlp
