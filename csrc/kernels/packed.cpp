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

// Rows of up to this many logits would leave most lanes idle, so each lane takes another row.
constexpr Index kFewLogits = 8;

template <class T>
static void log_softmax_across(T* items, Index rows, Index width) {
  std::array<std::array<T, kLanes<T>>, kFewLogits> columns{};
  for (Index first = 0; first < rows; first += kLanes<T>) {
    const Index count = std::min(kLanes<T>, rows - first);
    T* block = items + first * width;
    for (Index j = 0; j < width; ++j) {
      for (Index i = 0; i < count; ++i) columns[j][i] = block[i * width + j];
    }
    Vec<T> top = load(columns[0].data());
    for (Index j = 1; j < width; ++j) top = max(top, load(columns[j].data()));
    Vec<T> total(0);
    for (Index j = 0; j < width; ++j) total += bounded_exp(load(columns[j].data()) - top);
    const Vec<T> rest = log(total);
    for (Index j = 0; j < width; ++j) {
      store(columns[j].data(), load(columns[j].data()) - top - rest);
      for (Index i = 0; i < count; ++i) block[i * width + j] = columns[j][i];
    }
  }
}

template <class T>
void log_softmax_in_place(T* items, Index rows, Index width) {
  if (width <= kFewLogits) return log_softmax_across(items, rows, width);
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
