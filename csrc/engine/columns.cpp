// Ranks numbers and looks up tables, a block of rows at a time.
#include "engine/columns.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/platform.hpp"

namespace fusemlp {
namespace {

// This many rows of a wide table stay in cache while each column is written to them.
constexpr Index kTableRows = 64;
// A value takes two divisions, a square root and a binary search.
constexpr Index kCyclesPerValue = 40;

using BlockValues = std::array<double, kTableRows>;
using BlockPlaces = std::array<Index, kTableRows>;

// Counts, for each value, the sorted items that are at most that value. The binary searches advance
// together and without branches, so none waits for another.
BlockPlaces count_below(std::span<const double> sorted, const BlockValues& values, Index count) {
  BlockPlaces places;
  std::fill_n(places.begin(), count, 0);
  for (Index left = std::ssize(sorted); left > 0; left /= 2) {
    const Index step = left - left / 2;
    for (Index i = 0; i < count; ++i) {
      places[i] += step & -static_cast<Index>(sorted[places[i] + step - 1] <= values[i]);
    }
  }
  return places;
}

// Calls body(item, block) for every item and every block of rows.
template <class Item, class Body>
void for_each_block(std::span<const Item> items, Index rows, const Threads& threads,
                    const Body& body) {
  const Index cycles = rows * std::ssize(items) * kCyclesPerValue;
  run_team(threads.for_work(cycles, machine::kCallCyclesPerThread), threads, [&](Worker& worker) {
    // Subnormal numbers are not flushed here, since a column's spread may be one.
    const FloatMode mode(platform::kDefaultMode);
    const Range mine = worker.part_of({0, rows});
    for (Index first = mine.begin; first < mine.end; first += kTableRows) {
      for (const Item& item : items) body(item, mine.block(first, kTableRows));
    }
  });
}

// Standardises values by the column's centre and spread, and then maps them smoothly into (-3, 3).
// A missing value gives 0.
BlockValues squash(const RankedColumn& column, Range block) {
  constexpr double kFar = 1e9;
  const Index count = block.size();
  BlockValues values;
  std::copy_n(column.values + block.begin, count, values.begin());
  for (Index i = 0; column.period > 0 && i < count; ++i) {
    const double rest = std::fmod(values[i], column.period);
    values[i] = rest < 0 ? rest + column.period : rest;
  }
#pragma omp simd
  for (Index i = 0; i < count; ++i) {
    const double given = (values[i] / 2 - column.centre) / column.spread;
    const double below = given > kFar ? kFar : given == given ? given : 0;
    const double z = below < -kFar ? -kFar : below;
    values[i] = z / std::sqrt(1 + z * z / 9);
  }
  return values;
}

// Interpolates a value's rank linearly between the knots. It is constant beyond them.
double rank_at(const RankedColumn& column, double value, Index knots_below) {
  const Index low = std::max<Index>(knots_below - 1, 0);
  const Index high = std::min(knots_below, std::ssize(column.knots) - 1);
  const double gap = column.knots[high] - column.knots[low];
  const double share = gap > 0 ? (value - column.knots[low]) / gap : 0;
  return column.ranks[low] + share * (column.ranks[high] - column.ranks[low]);
}

}  // namespace

void place_numbers(std::span<const RankedColumn> columns, Matrix<float> inputs, Index rows,
                   const Threads& threads) {
  for_each_block(columns, rows, threads, [&](const RankedColumn& column, Range block) {
    const BlockValues values = squash(column, block);
    const BlockPlaces places = count_below(column.knots, values, block.size());
    for (Index i = 0; i < block.size(); ++i) {
      float* to = inputs.at(block.begin + i, &column - columns.data());
      to[0] = static_cast<float>(rank_at(column, values[i], places[i]));
      to[columns.size()] = static_cast<float>(values[i]);
    }
  });
}

void look_up(std::span<const KeyedTable> tables, Matrix<float> inputs, Index rows,
             const Threads& threads) {
  for_each_block(tables, rows, threads, [&](const KeyedTable& table, Range block) {
    // This is each row's entry in the table, or -1 once one of its values is unknown.
    BlockPlaces found{};
    for (const Key& key : table.keys) {
      BlockValues values;
      for (Index i = 0; i < block.size(); ++i) values[i] = *inputs.at(block.begin + i, key.input);
      const BlockPlaces places = count_below(key.edges, values, block.size());
      for (Index i = 0; i < block.size(); ++i) {
        const bool is_known = found[i] >= 0 && places[i] % 2 != 0;
        found[i] = is_known ? found[i] * (std::ssize(key.edges) / 2) + places[i] / 2 : -1;
      }
    }
    for (Index i = 0; i < block.size(); ++i) {
      float* to = inputs.at(block.begin + i, table.first_input);
      for (Index j = 0; j < table.width; ++j) {
        to[j] = found[i] < 0 ? 0 : table.rows[found[i] * table.width + j];
      }
    }
  });
}

}  // namespace fusemlp
