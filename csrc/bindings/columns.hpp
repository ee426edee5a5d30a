// The functions that turn the columns of a table into inputs, for Python.
#pragma once

#include "bindings/arrays.hpp"
#include "bindings/gil.hpp"
#include "engine/columns.hpp"

namespace fusemlp {

inline Matrix<float> inputs_of(const py::array& inputs) {
  require(inputs.ndim() == 2, "The inputs must be a matrix.");
  return {items_of<float>(inputs, 0), inputs.shape(1)};
}

// Fills the inputs for columns of numbers. A curve is an array of a column's period, centre and
// spread, then its knots, and then their ranks. `values` is a tuple of columns or, for a single
// row, an array of its numbers.
inline void place_columns(const py::tuple& curves, py::handle values, const py::array& inputs,
                          std::int32_t threads) {
  const Matrix<float> matrix = inputs_of(inputs);
  const Index rows = inputs.shape(0);
  const auto count = static_cast<Index>(curves.size());
  const bool is_row = !py::isinstance<py::tuple>(values);
  require(2 * count <= matrix.stride && (!is_row || rows == 1), "The inputs have another shape.");
  const double* row = is_row ? items_of<const double>(values, count) : nullptr;
  std::vector<RankedColumn> columns;
  columns.reserve(count);
  for (const py::handle item : curves) {
    const double* curve = items_of<const double>(item, 5);
    const auto knots =
        static_cast<std::size_t>(py::reinterpret_borrow<py::array>(item).size() - 3) / 2;
    const double* own = is_row
                            ? row + columns.size()
                            : items_of<const double>(
                                  py::reinterpret_borrow<py::tuple>(values)[columns.size()], rows);
    columns.push_back({own, curve[0], curve[1], curve[2], {curve + 3, knots}, curve + 3 + knots});
  }
  const NoGil no_gil(rows * count * machine::kLookUp);
  place_numbers(columns, matrix, rows, Threads{threads});
}

// Fills the inputs that come from tables. Each table is a tuple of the first input that it fills,
// its rows, the inputs of its keys, and their edges.
inline void look_up_tables(const py::tuple& given, const py::array& inputs, std::int32_t threads) {
  const Matrix<float> matrix = inputs_of(inputs);
  std::vector<KeyedTable> tables;
  tables.reserve(given.size());
  for (const py::handle item : given) {
    const auto parts = item.cast<py::tuple>();
    const auto rows = parts[1].cast<py::array>();
    const auto key_inputs = parts[2].cast<py::tuple>();
    KeyedTable table{{}, nullptr, rows.shape(1), parts[0].cast<Index>()};
    Index size = table.width;
    for (const py::handle edges : parts[3].cast<py::tuple>()) {
      const auto input = key_inputs[table.keys.size()].cast<Index>();
      const std::size_t count = py::len(edges);
      require(input >= 0 && input < matrix.stride && count % 2 == 0, "A key is malformed.");
      table.keys.push_back({input, {items_of<const double>(edges, 0), count}});
      size *= static_cast<Index>(count / 2);
    }
    require(table.first_input >= 0 && table.first_input + table.width <= matrix.stride,
            "A table lies outside the inputs.");
    table.rows = items_of<const float>(parts[1], size);
    tables.push_back(std::move(table));
  }
  const NoGil no_gil(inputs.shape(0) * std::ssize(tables) * machine::kLookUp);
  look_up(tables, matrix, inputs.shape(0), Threads{threads});
}

}  // namespace fusemlp
