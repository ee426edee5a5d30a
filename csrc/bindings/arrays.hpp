// Views of NumPy arrays. Python has validated them, so the checks here only guard memory against a
// bug.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <optional>

#include "engine/model.hpp"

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

// These return the items of an array of the model's type, to write or only to read.
inline void* numbers_of(const ModelSpec& model, py::handle object, Index size) {
  return model.is_double ? static_cast<void*>(items_of<double>(object, size))
                         : items_of<float>(object, size);
}
inline const void* constants_of(const ModelSpec& model, py::handle object, Index size) {
  return model.is_double ? static_cast<const void*>(items_of<const double>(object, size))
                         : items_of<const float>(object, size);
}

inline py::dtype dtype_of(const ModelSpec& model) {
  return model.is_double ? py::dtype::of<double>() : py::dtype::of<float>();
}

// Makes an uninitialised matrix. pybind11's constructor would allocate its shape and strides, which
// takes a tenth of a small prediction.
inline py::array new_matrix(const py::dtype& dtype, Index rows, Index columns) {
  const auto& numpy = py::detail::npy_api::get();
  const std::array<Py_intptr_t, 2> shape{rows, columns};
  PyObject* array = numpy.PyArray_NewFromDescr_(numpy.PyArray_Type_, dtype.inc_ref().ptr(), 2,
                                                shape.data(), nullptr, nullptr, 0, nullptr);
  if (array == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::array>(array);
}

// Excludes subclasses of ndarray, since one such as a masked array may mean more than its memory
// holds.
inline bool is_plain_array(py::handle object) {
  return Py_TYPE(object.ptr()) == py::detail::npy_api::get().PyArray_Type_;
}

// A matrix that the engine can read in place, if `object` is one.
inline std::optional<Source> dense_source(py::handle object, Index columns) {
  if (!is_plain_array(object)) return std::nullopt;
  const auto array = py::reinterpret_borrow<py::array>(object);
  const py::dtype dtype = array.dtype();
  // On Windows and on Apple's processors, a long double is a double.
  const char code = dtype.char_() == 'g' && dtype.itemsize() == 8 ? 'd' : dtype.char_();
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

// A dense matrix, or the tuple (values, columns, row starts, longest row) of a sparse one that has
// been checked and that nobody else can change.
inline Source source_of(const ModelSpec& model, py::handle object, Index columns) {
  if (const auto dense = dense_source(object, columns)) return *dense;
  require(py::isinstance<py::tuple>(object),
          "An array changed its shape or type while it was in use.");
  const auto parts = py::reinterpret_borrow<py::tuple>(object);
  const auto rows = static_cast<Index>(py::len(parts[2])) - 1;
  const auto* starts = items_of<const std::int64_t>(parts[2], 1);
  return {.data = constants_of(model, parts[0], starts[rows]),
          .rows = rows,
          .columns = columns,
          .starts = starts,
          .indices = items_of<const std::int32_t>(parts[1], starts[rows]),
          .longest_row = parts[3].cast<Index>()};
}

}  // namespace fusemlp
