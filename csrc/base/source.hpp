// The caller's data, read in place one batch at a time.
#pragma once

#include <cstdint>

#include "base/range.hpp"

namespace fusemlp {

enum class Element : std::uint8_t { kFloat32, kFloat64, kUint8 };

// A view of the caller's matrix. It is strided or, if it has `starts`, in compressed sparse rows
// whose values have the network's own type.
struct Source {
  const void* data = nullptr;
  Index rows = 0;
  Index columns = 0;
  Element element = Element::kFloat32;
  Index row_step = 0;  // in elements
  Index column_step = 1;
  const std::int64_t* starts = nullptr;
  const std::int32_t* indices = nullptr;
  Index longest_row = 0;  // in entries
  // With these, a dense item is read as (x - shift) * factor of its column, in float64.
  const double* shift = nullptr;
  const double* factor = nullptr;

  [[nodiscard]] bool is_sparse() const { return starts != nullptr; }

  // Bounds the number of stored entries in any `count` distinct rows.
  [[nodiscard]] Index most_entries(Index count) const {
    return is_sparse() ? std::min<Index>(count * longest_row, starts[rows] - starts[0]) : 0;
  }

  [[nodiscard]] Index item_bytes() const {
    return element == Element::kUint8 ? 1 : element == Element::kFloat32 ? 4 : 8;
  }

  // Returns a view of some rows.
  [[nodiscard]] Source block(Range wanted) const {
    Source block = *this;
    block.rows = wanted.size();
    if (is_sparse()) {
      block.starts += wanted.begin;
    } else {
      block.data = static_cast<const char*>(data) + wanted.begin * row_step * item_bytes();
    }
    return block;
  }

  // Returns a view of some columns of a dense source.
  [[nodiscard]] Source slice(Range wanted) const {
    Source slice = *this;
    slice.data = static_cast<const char*>(data) + wanted.begin * column_step * item_bytes();
    slice.columns = wanted.size();
    if (shift != nullptr) {
      slice.shift += wanted.begin;
      slice.factor += wanted.begin;
    }
    return slice;
  }
};

// Says which rows of the data make up a batch: order[first], order[first + 1], ..., or without an
// order, first, first + 1, ...
struct Selection {
  const std::int64_t* order = nullptr;
  Index first = 0;

  Index operator[](Index row) const { return order != nullptr ? order[first + row] : first + row; }
};

}  // namespace fusemlp
