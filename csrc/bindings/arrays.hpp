// Views of NumPy arrays. Python prepares them; the checks here are the last line of defence.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "engine/source.hpp"

namespace fusemlp {

namespace py = pybind11;

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

// The items of a packed array of at least `size`, or null for None. The caller keeps it alive.
template <class T>
T* items_of(py::handle object, Index size) {
  if (object.is_none()) return nullptr;
  using Item = std::remove_const_t<T>;
  require(py::isinstance<py::array_t<Item, py::array::c_style>>(object),
          "The engine was given an array of the wrong type or layout.");
  auto array = py::reinterpret_borrow<py::array>(object);
  require(array.size() >= size, "The engine was given an array that is too short.");
  if constexpr (std::is_const_v<T>) {
    return static_cast<T*>(array.data());
  } else {
    return static_cast<T*>(array.mutable_data());
  }
}

// A matrix that the engine can read in place, if `object` is one.
inline std::optional<Source> dense_source(py::handle object, Index columns) {
  if (!py::isinstance<py::array>(object)) return std::nullopt;
  const auto array = py::reinterpret_borrow<py::array>(object);
  const py::dtype dtype = array.dtype();
  const char code = dtype.char_();
  const bool native = dtype.byteorder() == '=' || dtype.byteorder() == '|';
  if (!native || (code != 'f' && code != 'd' && code != 'B') || array.ndim() != 2 ||
      array.shape(1) != columns || (array.flags() & py::detail::npy_api::NPY_ARRAY_ALIGNED_) == 0) {
    return std::nullopt;
  }
  const Index item = dtype.itemsize();
  return Source{.data = array.data(),
                .rows = array.shape(0),
                .columns = columns,
                .element = code == 'f'   ? Element::kFloat32
                           : code == 'd' ? Element::kFloat64
                                         : Element::kUint8,
                .row_step = array.strides(0) / item,
                .column_step = columns == 1 ? 1 : array.strides(1) / item};
}

// A dense matrix, or the tuple (values, columns, row starts) of a checked sparse one.
template <class T>
Source source_of(py::handle object, Index columns) {
  if (const auto dense = dense_source(object, columns)) return *dense;
  require(py::isinstance<py::tuple>(object), "The engine cannot read this matrix.");
  const auto parts = py::reinterpret_borrow<py::tuple>(object);
  const auto rows = static_cast<Index>(py::len(parts[2])) - 1;
  const auto* starts = items_of<const std::int64_t>(parts[2], 1);
  return {.data = items_of<const T>(parts[0], starts[rows]),
          .rows = rows,
          .columns = columns,
          .starts = starts,
          .indices = items_of<const std::int32_t>(parts[1], starts[rows])};
}

}  // namespace fusemlp
