// The caller's data, read in place one batch at a time.
#pragma once

#include "kernels/csr.hpp"

namespace fusemlp {

enum class Element : std::uint8_t { kFloat32, kFloat64, kUint8 };

// A strided matrix or, if it has `starts`, compressed sparse rows of the network's own type.
struct Source {
  const void* data = nullptr;
  Index rows = 0;
  Index columns = 0;
  Element element = Element::kFloat32;
  Index row_step = 0;  // in elements
  Index column_step = 1;
  const std::int64_t* starts = nullptr;
  const std::int32_t* indices = nullptr;

  [[nodiscard]] bool is_sparse() const { return starts != nullptr; }

  [[nodiscard]] Index item_bytes() const {
    return element == Element::kUint8 ? 1 : element == Element::kFloat32 ? 4 : 8;
  }

  // Some of the columns of a dense source.
  [[nodiscard]] Source slice(Range wanted) const {
    Source slice = *this;
    slice.data = static_cast<const char*>(data) + wanted.begin * column_step * item_bytes();
    slice.columns = wanted.size();
    return slice;
  }
};

// The rows of the data that make a batch: order[first], order[first + 1], ..., or first, ...
struct Selection {
  const std::int64_t* order = nullptr;
  Index first = 0;

  Index operator[](Index row) const { return order != nullptr ? order[first + row] : first + row; }
};

template <class T, class From>
[[gnu::always_inline]] inline Vec<T> load_converted(const From* from) {
  if constexpr (std::is_same_v<From, T>) return load(from);
  std::array<T, kLanes<T>> lanes;
#pragma omp simd
  for (Index lane = 0; lane < kLanes<T>; ++lane) lanes[lane] = static_cast<T>(from[lane]);
  return load(lanes.data());
}

template <class T, class From>
bool gather_from(const Source& source, Selection selection, Range rows, Matrix<T> to) {
  const auto start = [&](Index row) {
    return static_cast<const From*>(source.data) + selection[row] * source.row_step;
  };
  const Index count = source.columns;
  // Shuffled rows defeat the hardware's prefetcher. This keeps about 4 KB on its way.
  const Index ahead = ceil_div(4096, ceil_div(count, kLineItems<From>) * kCacheLine);
  const bool prefetches = selection.order != nullptr && source.column_step == 1;
  // A row's last vector may read on towards later rows, but not past the end of the last.
  const Index whole = vectors_for<T>(count) * kLanes<T>;
  const Index safe_rows = whole == count ? source.rows
                          : source.row_step > 0
                              ? source.rows - ceil_div(whole - count, source.row_step)
                              : 0;
  Index fetched = rows.begin + 1;
  Vec<T> check(0);  // x - x has no bit set unless x is NaN or infinite
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (; prefetches && fetched < std::min(row + ahead + 1, rows.end); ++fetched) {
      prefetch<false>(start(fetched), count);
      __builtin_prefetch(start(fetched) + count - 1);
    }
    const From* from = start(row);
    T* into = to.at(row);
    const Index by_vectors = source.column_step != 1      ? 0
                             : selection[row] < safe_rows ? whole
                                                          : whole - kLanes<T>;
    Index at = 0;
    for (; at < by_vectors; at += kLanes<T>) {
      const Vec<T> items = first_lanes(load_converted<T>(from + at), count - at);
      store(into + at, items);
      check |= items - items;
    }
    for (Index i = at; i < count; ++i) into[i] = static_cast<T>(from[i * source.column_step]);
    for (; at < count; at += kLanes<T>) check |= load(into + at) - load(into + at);
  }
  return all(check == 0);
}

template <class T>
SparseRow<T> sparse_row(const Source& source, Index row) {
  const Index first = source.starts[row];
  return {source.indices + first,
          static_cast<const T*>(source.data) + first,
          source.starts[row + 1] - first,
          {}};
}

// Fills the rows of `to` from the selected rows. Returns whether all that it read was finite.
// Python has checked sparse values.
template <class T>
bool gather(const Source& source, Selection selection, Range rows, Matrix<T> to) {
  if (source.is_sparse()) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const SparseRow<T> entries = sparse_row<T>(source, selection[row]);
      std::fill_n(to.at(row), source.columns, T{0});
      for (Index i = 0; i < entries.count; ++i) *to.at(row, entries.columns[i]) = entries.values[i];
    }
    return true;
  }
  switch (source.element) {
    case Element::kFloat32:
      return gather_from<T, float>(source, selection, rows, to);
    case Element::kFloat64:
      return gather_from<T, double>(source, selection, rows, to);
    default:
      return gather_from<T, std::uint8_t>(source, selection, rows, to);
  }
}

}  // namespace fusemlp
