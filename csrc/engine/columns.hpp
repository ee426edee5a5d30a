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
  double period;  // if not 0, a value counts by its place in a cycle of this length
  double centre;  // of the halves of the values, as is `spread`
  double spread;
  std::span<const double> knots;  // ascending, and at least one
  const double* ranks;
};

// Of n columns, number i gives its rank to input i, and its squashed value to input n + i.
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
  Index first_input;  // that it fills
};

void look_up(std::span<const KeyedTable> tables, Matrix<float> inputs, Index rows,
             const Threads& threads);

}  // namespace fusemlp
