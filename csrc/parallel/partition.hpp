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
  // The slice has this share, out of `whole`, of the units.
  Range part{0, 1};
  Index whole = 1;
  // In a pipeline, the second half of the inputs comes after the first, and continues its sums.
  bool is_pipelined = false;

  // Halves and parts end on cache lines, so that no two threads write to one line.
  template <class T>
  [[nodiscard]] Range half_of(Index width) const {
    return Range{0, width}.part(half, partition.halves, kLineItems<T>);
  }
  template <class T>
  [[nodiscard]] Range part_of(Range columns) const {
    return columns.scaled(part, whole, kLineItems<T>);
  }
};

// A thread's slice of the given rows, under a partition whose pieces divide the team.
inline Slice slice_of(Rank rank, Range rows, Partition partition = {}) {
  if (rank.size == 1) return {rows};
  const Index in_half = rank.size / partition.halves;
  const Index half = rank.index / in_half;
  // The threads of a group have the same rows. Each cut follows the shares of the threads beside
  // it.
  const Index first = rank.index - rank.index % partition.parts;
  const Range of_half{rank.edge(half * in_half), rank.edge((half + 1) * in_half)};
  const Range of_group{rank.edge(first), rank.edge(first + partition.parts)};
  return {
      rows.scaled({of_group.begin - of_half.begin, of_group.end - of_half.begin}, of_half.size()),
      partition,
      half,
      {rank.edge(rank.index) - of_group.begin, rank.edge(rank.index + 1) - of_group.begin},
      of_group.size()};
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

// Calls body(parts) for each divisor of the team that leaves a part two cache lines of a row.
template <class Body>
void for_each_count_of_parts(Index width, Index line_items, Index team, const Body& body) {
  const Index most = std::clamp<Index>(ceil_div(width, line_items) / 2, 1, team);
  for (Index parts = 1; parts <= most; ++parts) {
    if (team % parts == 0) body(parts);
  }
}

// Estimates what dividing a stage costs each thread in a step.
struct Traffic {
  Traffic(const ProductShape& shape, Index rows, Index team, Partition partition) {
    const auto real = [](Index count) { return static_cast<double>(count); };
    const double halves = real(partition.halves);
    const double parts = real(partition.parts);
    const double pieces = halves * parts;
    const double groups = real(team) / pieces;
    const double weights = real(shape.inputs * shape.units);
    const double in = real(rows * shape.inputs);
    const double out = real(rows * shape.units);
    // The groups share the update of the weights that each reads, and that needs all their rows.
    between_groups = (1 - 1 / groups) * (weights / pieces + in / halves / groups + out / parts);
    // A thread reads its group's whole input. A halved sum crosses, and then its gradient does.
    within_group = (1 - 1 / parts) * (in / halves + out / parts) + (halves - 1) * 2 * out / pieces;
    barriers = parts > 1 ? 2 : halves - 1;
    if (shape.has_backward && pieces > 1) {
      within_group += (1 - 1 / parts) * (weights * groups / pieces + out / 2) +
                      in * halves / pieces / parts / 2;
      barriers += halves;
    }
    within_group /= groups;
    if (shape.has_backward) transposed = weights / pieces;
  }

  // These count the items that a thread reads after another has written them.
  double between_groups;
  double within_group;
  double barriers;
  // The backward pass transposes this many weights.
  double transposed = 0;
};

// Chooses the partition that moves the least data between cores, since what one core wrote is slow
// for another to read. `row_penalty` multiplies the estimate for dividing the rows, so 0 always
// chooses to divide them alone.
inline Partition best_partition(const ProductShape& shape, Index rows, Index team,
                                double row_penalty) {
  Partition best;
  double least = std::numeric_limits<double>::infinity();
  for (Index halves = 1; halves <= (shape.can_halve && team % 2 == 0 ? 2 : 1); ++halves) {
    for_each_count_of_parts(shape.units, shape.line_items, team / halves, [&](Index parts) {
      const Partition partition{halves, parts, halves == 2 && parts == 1 && shape.reads_input};
      const Traffic traffic(shape, rows, team, partition);
      const double items =
          row_penalty * (traffic.between_groups + machine::kTransposedItem * traffic.transposed) +
          traffic.within_group +
          traffic.barriers * static_cast<double>(machine::kBarrierItems * team) / 2;
      if (items >= least) return;
      least = items;
      best = partition;
    });
  }
  return best;
}

// A thread's slice of the update of a matrix. It updates the weights that it reads in the forward
// pass. If it reads them all, it takes the block that needs least of what other threads wrote. Rows
// count twice, since their operand is read down its columns.
template <class T>
Slice slice_of_weights(Rank rank, Partition partition, Index rows, Index columns) {
  if (partition.by_rows_alone() && rank.size > 1) {
    const auto items = [&](Index parts) {
      return 2 * rows * parts + columns * (rank.size / parts);
    };
    for_each_count_of_parts(columns, kLineItems<T>, rank.size, [&](Index parts) {
      if (items(parts) < items(partition.parts)) partition.parts = parts;
    });
  }
  return slice_of(rank, slice_of(rank, {}, partition).half_of<T>(rows), partition);
}

}  // namespace fusemlp
