// Cuts the caller's matrices of float32 or float64 into tiles, and packs each tile into a buffer,
// so that every lane is busy at any width.
//
// The kernels that use it work on ranges of rows. If those start at multiples of patch_rows(), the
// results do not depend on how the rows were divided.
#pragma once

#include <algorithm>
#include <array>
#include <functional>

#include "base/machine.hpp"
#include "base/source.hpp"
#include "kernels/vector.hpp"

namespace fusemlp {

// A tile has at most this many items, so that the buffers of a mixture stay in L1.
constexpr Index kPatchItems = 512;

constexpr Index patch_rows(Index width) { return std::max<Index>(1, kPatchItems / width); }

// Buffers are filled to a multiple of this many items, which is whole vectors of any type.
constexpr Index kPatchGrain = 16;

template <class T>
struct alignas(machine::kCacheLine) PatchBuffer : std::array<T, kPatchItems> {};

// A tile of a matrix: either whole rows, or a part of one row.
struct Patch {
  Range rows;
  Range columns;

  [[nodiscard]] Index size() const { return rows.size() * columns.size(); }
  [[nodiscard]] Index padded_size() const { return ceil_div(size(), kPatchGrain) * kPatchGrain; }

  // Packs the tile that lies `offset` columns further right, and pads it with ones. Rows past the
  // source's last start again from its first.
  template <class T>
  void read(const Source& source, PatchBuffer<T>& buffer, Index offset = 0) const {
    source.element == Element::kFloat32 ? read_as<float>(source, buffer.data(), offset)
                                        : read_as<double>(source, buffer.data(), offset);
    std::fill(buffer.data() + size(), buffer.data() + padded_size(), T{1});
  }

  // Returns the tile's items, followed by any numbers up to the padded size. They are the source's
  // own if it is packed and of that type, and otherwise a copy in the buffer.
  template <class T>
  const T* items(const Source& source, PatchBuffer<T>& buffer) const {
    constexpr Element kElement = std::is_same_v<T, float> ? Element::kFloat32 : Element::kFloat64;
    const Index first = rows.begin * source.columns + columns.begin;
    if (source.element == kElement && source.column_step == 1 &&
        source.row_step == source.columns &&
        first + padded_size() <= source.rows * source.columns) {
      return static_cast<const T*>(source.data) + first;
    }
    read(source, buffer);
    return buffer.data();
  }

  template <class From, class T>
  void read_as(const Source& source, T* to, Index offset) const {
    const Index width = columns.size();
    const Index down = source.row_step;
    const Index across = source.column_step;
    const From* first = static_cast<const From*>(source.data) + (columns.begin + offset) * across;
    for (Index left = rows.size(), row = rows.begin % source.rows; left > 0; row = 0) {
      const Index count = std::min(left, source.rows - row);
      const From* from = first + row * down;
      if (across == 1 && down == width) {
        convert(from, count * width, to);
      } else if (down == 0) {
        for (Index j = 0; j < width; ++j) to[j] = static_cast<T>(from[j * across]);
        for (Index done = width; done < count * width; done *= 2)
          std::copy_n(to, std::min(done, count * width - done), to + done);
      } else if (across == 1 && width >= 8) {
        for (Index i = 0; i < count; ++i) convert(from + i * down, width, to + i * width);
      } else {
        for (Index j = 0; j < width; ++j) {
          for (Index i = 0; i < count; ++i)
            to[i * width + j] = static_cast<T>(from[i * down + j * across]);
        }
      }
      to += count * width;
      left -= count;
    }
  }

  // Copies in runs of 8, of which the last overlaps the one before, so no scalar loop ends a row.
  template <class From, class T>
  [[gnu::always_inline]] static void convert(const From* from, Index count, T* to) {
    if (count < 8) {
      for (Index i = 0; i < count; ++i) to[i] = static_cast<T>(from[i]);
      return;
    }
    for (Index next = 0; next < count; next += 8) {
      const Index at = std::min(next, count - 8);
#pragma omp simd
      for (Index i = 0; i < 8; ++i) to[at + i] = static_cast<T>(from[at + i]);
    }
  }

  // Copies a buffer to the tile's place in a packed matrix of that width.
  template <class T>
  void write(const PatchBuffer<T>& buffer, T* matrix, Index width) const {
    std::copy_n(buffer.data(), size(), matrix + rows.begin * width + columns.begin);
  }

  // Sets each vector of `to` to function(that vector of each buffer).
  template <class T, class Function, class... Buffers>
  [[gnu::flatten]] void map(PatchBuffer<T>& to, const Function& function,
                            const Buffers&... buffers) const {
    for (Index at = 0, end = padded_size(); at < end; at += kLanes<T>)
      store(to.data() + at, function(load(buffers.data() + at)...));
  }

  // Does the same from the results of items() straight to the tile's place in a packed matrix.
  template <class T, class Function, class... Items>
  [[gnu::flatten]] void map_into(T* matrix, Index width, const Function& function,
                                 const Items*... items) const {
    T* to = matrix + rows.begin * width + columns.begin;
    const Index whole = size() / kLanes<T> * kLanes<T>;
    for (Index at = 0; at < whole; at += kLanes<T>) store(to + at, function(load(items + at)...));
    if (const Index rest = size() - whole; rest > 0) {
      alignas(machine::kCacheLine) std::array<T, kLanes<T>> last;
      store(last.data(), function(load(items + whole)...));
      std::copy_n(last.data(), rest, to + whole);
    }
  }

  // Subtracts the sum of each row of `terms` from that row's total.
  void subtract_rows(const PatchBuffer<double>& terms, PatchBuffer<double>& totals) const {
    const Index width = columns.size();
    const Index count = rows.size();
    if (width == 1) return map(totals, std::minus(), totals, terms);
    const Index whole = width / kLanes<double> * kLanes<double>;
    for (Index i = 0; whole > 0 && i < count; ++i) {
      Vec<double> sum(0);
      for (Index j = 0; j < whole; j += kLanes<double>) sum += load(terms.data() + i * width + j);
      totals[i] -= reduce_add(sum);
    }
    for (Index j = whole; j < width; ++j) {
      for (Index i = 0; i < count; ++i) totals[i] -= terms[i * width + j];
    }
  }
};

// Calls body(rows) for each row of tiles.
template <class Body>
void for_row_blocks(Range rows, Index width, const Body& body) {
  const Index size = patch_rows(width);
  for (Index row = rows.begin; row < rows.end; row += size) body(rows.block(row, size));
}

template <class Body>
void for_patches_of(Range rows, Index width, const Body& body) {
  for (Index column = 0; column < width; column += kPatchItems)
    body(Patch{rows, Range{0, width}.block(column, kPatchItems)});
}

// Calls body(tile) for each tile of those rows.
template <class Body>
void for_patches(Range rows, Index width, const Body& body) {
  for_row_blocks(rows, width, [&](Range block) { for_patches_of(block, width, body); });
}

using Doubles = Vec<double>;

}  // namespace fusemlp
