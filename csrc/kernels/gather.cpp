// Converts, scales and checks the caller's rows in the one pass that copies them.
#include "kernels/gather.hpp"

#include "kernels/vector.hpp"

namespace fusemlp {
namespace {

template <class T, class From>
[[gnu::always_inline]] inline Vec<T> load_converted(const From* from) {
  if constexpr (std::is_same_v<From, T>) return load(from);
  std::array<T, kLanes<T>> lanes;
#pragma omp simd
  for (Index lane = 0; lane < kLanes<T>; ++lane) lanes[lane] = static_cast<T>(from[lane]);
  return load(lanes.data());
}

template <class T, class From>
[[gnu::always_inline]] inline Vec<T> load_scaled(const From* from, const double* shift,
                                                 const double* factor) {
  std::array<T, kLanes<T>> lanes;
#pragma omp simd
  for (Index lane = 0; lane < kLanes<T>; ++lane) {
    lanes[lane] = static_cast<T>((static_cast<double>(from[lane]) - shift[lane]) * factor[lane]);
  }
  return load(lanes.data());
}

template <class T, class From, bool Scales>
bool gather_from(const Source& source, Selection selection, Range rows, Matrix<T> to) {
  const auto start = [&](Index row) {
    return static_cast<const From*>(source.data) + selection[row] * source.row_step;
  };
  const Index count = source.columns;
  const double* const shift = source.shift;
  const double* const factor = source.factor;
  // Shuffled rows defeat the hardware's prefetcher.
  const Index ahead = ceil_div(machine::kReadAhead, ceil_div(count, kLineItems<From>) * kCacheLine);
  const bool prefetches = selection.order != nullptr && source.column_step == 1;
  // A row's last vector load may reach into later rows, but not past the end of the array.
  const Index whole = vectors_for<T>(count) * kLanes<T>;
  const Index safe_rows = whole == count ? source.rows
                          : source.row_step > 0
                              ? source.rows - ceil_div(whole - count, source.row_step)
                              : 0;
  Index fetched = rows.begin + 1;
  Vec<T> check(0);  // x - x has no bit set unless x is NaN or infinite
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (; prefetches && fetched < std::min(row + ahead + 1, rows.end); ++fetched) {
      const From* next = start(fetched);
      for (Index at = 0; at < count; at += kLineItems<From>) __builtin_prefetch(next + at);
      __builtin_prefetch(next + count - 1);
    }
    const From* from = start(row);
    T* into = to.at(row);
    const Index by_vectors = source.column_step != 1      ? 0
                             : selection[row] < safe_rows ? whole
                                                          : whole - kLanes<T>;
    Index at = 0;
    for (; at < by_vectors; at += kLanes<T>) {
      const Vec<T> items = first_lanes(Scales ? load_scaled<T>(from + at, shift + at, factor + at)
                                              : load_converted<T>(from + at),
                                       count - at);
      store(into + at, items);
      check |= items - items;
    }
    for (Index i = at; i < count; ++i) {
      const auto item = static_cast<double>(from[i * source.column_step]);
      into[i] = static_cast<T>(Scales ? (item - shift[i]) * factor[i] : item);
    }
    for (; at < count; at += kLanes<T>) check |= load(into + at) - load(into + at);
  }
  return all(check == 0);
}

template <class T, class From>
bool gather_from(const Source& source, Selection selection, Range rows, Matrix<T> to) {
  return source.shift != nullptr ? gather_from<T, From, true>(source, selection, rows, to)
                                 : gather_from<T, From, false>(source, selection, rows, to);
}

}  // namespace

template <class T>
bool gather(const Source& source, Selection selection, Range rows, Matrix<T> to) {
  if (source.is_sparse()) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      SparseRow<T>::of(source, selection[row]).scatter({0, source.columns}, to.at(row));
    }
    return true;
  }
  if (source.element == Element::kFloat32)
    return gather_from<T, float>(source, selection, rows, to);
  if (source.element == Element::kFloat64)
    return gather_from<T, double>(source, selection, rows, to);
  return gather_from<T, std::uint8_t>(source, selection, rows, to);
}

template bool gather(const Source&, Selection, Range, Matrix<float>);
template bool gather(const Source&, Selection, Range, Matrix<double>);

}  // namespace fusemlp
