// Turns the columns of a table into a network's inputs.
#pragma once

#include <span>
#include <vector>

#include "base/matrix.hpp"
#include "parallel/team.hpp"

namespace fusemlp {

// A column of numbers, with NaN where one is missing, and the function that gives their ranks.
struct RankedColumn {
  const double* values;
  // Unless the period is 0, values are taken modulo the period.
  double period;
  // The centre and the spread are those of the values divided by 2, which cannot overflow.
  double centre;
  double spread;
  // There is at least one knot. They ascend, and each has a rank.
  std::span<const double> knots;
  const double* ranks;
};

// With n columns, column i writes its rank to input i, and its squashed value to input n + i.
void place_numbers(std::span<const RankedColumn> columns, Matrix<float> inputs, Index rows,
                   const Threads& threads);

// The values of one input that a table knows. Value i lies between the edges 2i and 2i + 1.
struct Key {
  Index input;
  std::span<const double> edges;
};

// A row of `width` numbers for each combination of the keys' values, of which the last varies
// fastest. A combination with an unknown value gives zeros.
struct KeyedTable {
  std::vector<Key> keys;
  const float* rows;
  Index width;
  // The table fills `width` inputs, starting at this one.
  Index first_input;
};

// Fills each table's inputs with the table's row for the values of its keys.
void look_up(std::span<const KeyedTable> tables, Matrix<float> inputs, Index rows,
             const Threads& threads);

}  // namespace fusemlp
