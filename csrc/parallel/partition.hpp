// How the threads of a team divide a stage, and the policy that chooses it.
#pragma once

#include "base/matrix.hpp"
#include "parallel/team.hpp"

namespace fusemlp {

// Says how a team divides a stage. The weights are cut into `halves` of the inputs, and each of
// those into `parts` of the units. The threads that share a piece divide the rows of the batch.
struct Partition {
  Index halves = 1;
  Index parts = 1;
  // If this is set, each thread gathers only its half of the input's columns. The halves go to
  // separate matrices, or each core's prefetcher would run on into the other half and evict it from
  // the other core.
  bool gathers_halves = false;

  [[nodiscard]] bool by_rows_alone() const { return halves * parts == 1; }
  bool operator==(const Partition&) const = default;
};

// A thread's piece of a pass.
struct Slice {
  Range rows;
  Partition partition{};
  Index half = 0;
  Index part = 0;

  // Halves and parts end on cache lines, so that no two threads write to one line.
  template <class T>
  [[nodiscard]] Range half_of(Index width) const {
    return Range{0, width}.part(half, partition.halves, kLineItems<T>);
  }
  template <class T>
  [[nodiscard]] Range part_of(Range columns) const {
    return columns.part(part, partition.parts, kLineItems<T>);
  }
};

// A thread's slice of the given rows, under a partition whose pieces divide the team.
inline Slice slice_of(Rank rank, Range rows, Partition partition = {}) {
  if (rank.size == 1) return {rows};
  const Index in_half = rank.size / partition.halves;
  const Index index = rank.index % in_half;
  return {rows.part(index / partition.parts, in_half / partition.parts), partition,
          rank.index / in_half, index % partition.parts};
}

// What best_partition() must know of a stage that multiplies by a matrix.
struct ProductShape {
  Index inputs;
  Index units;
  Index line_items;
  bool can_halve;
  bool has_backward;
  // This is set if the stage's input is the gathered batch.
  bool reads_input;
};

// The largest divisor of the team that leaves each thread two cache lines of a row.
inline Index most_parts(Index width, Index line_items, Index team) {
  Index parts = std::clamp<Index>(ceil_div(width, line_items) / 2, 1, team);
  while (team % parts != 0) --parts;
  return parts;
}

// Chooses the partition that moves the least data between cores, since what one core wrote is slow
// for another to read. `row_penalty` multiplies the estimate for dividing by rows alone, so 0
// always chooses that.
inline Partition best_partition(const ProductShape& shape, Index rows, Index team,
                                double row_penalty) {
  constexpr Index kBarrier = machine::kBarrierItems;
  const Index weights = shape.inputs * shape.units;
  const Index in = rows * shape.inputs;
  const Index out = rows * shape.units;
  // These estimate the items that each of two threads reads from the other in a step.
  const Index by_rows = weights / 2 + in / 4 + out / 2;
  const Index by_units = in / 2 + out / 2 + 2 * kBarrier +
                         (shape.has_backward ? (weights + in + out) / 4 + kBarrier : 0);
  const Index by_halves = out + kBarrier + (shape.has_backward ? in / 2 + 2 * kBarrier : 0);
  const bool halve = shape.can_halve && team % 2 == 0 && by_halves < by_units;
  const auto least = static_cast<double>(halve ? by_halves : by_units);
  if (row_penalty * static_cast<double>(by_rows) <= least) return {};
  const Index halves = halve ? 2 : 1;
  const Index parts = most_parts(shape.units, shape.line_items, team / halves);
  return {halves, parts, halve && parts == 1 && shape.reads_input};
}

// A thread's slice of the update of a matrix. It updates the weights that it reads in the forward
// pass. If it reads them all, it cuts the longer side, to need less of what other threads wrote.
template <class T>
Slice slice_of_weights(Rank rank, Partition partition, Index rows, Index columns) {
  if (partition.by_rows_alone() && rank.size > 1 && columns > 2 * rows) {
    partition.parts = most_parts(columns, kLineItems<T>, rank.size);
  }
  return slice_of(rank, slice_of(rank, {}, partition).half_of<T>(rows), partition);
}

}  // namespace fusemlp
