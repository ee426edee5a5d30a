// How the threads of a team divide a stage.
#pragma once

#include "kernels/matrix.hpp"

namespace fusemlp {

// One thread of a team.
struct Member {
  Index rank = 0;
  Index size = 1;
};

// A stage's weights are cut into `halves` of its inputs, and each of those into `parts` of its
// units. The threads that share a piece divide the rows of the batch.
struct Cut {
  Index halves = 1;
  Index parts = 1;
  bool own_input = false;  // each thread gathers its half of the input into its workspace

  [[nodiscard]] bool by_rows_alone() const { return halves * parts == 1; }
  bool operator==(const Cut&) const = default;
};

// A thread's piece of a pass.
struct Share {
  Range rows;
  Cut cut{};
  Index half = 0;
  Index part = 0;

  // These two end on cache lines, so that no two threads write to one.
  template <class T>
  [[nodiscard]] Range half_of(Index width) const {
    return Range{0, width}.part(half, cut.halves, kLineItems<T>);
  }
  template <class T>
  [[nodiscard]] Range part_of(Range columns) const {
    return columns.part(part, cut.parts, kLineItems<T>);
  }
};

// The member's share of the given rows, under a cut whose pieces divide the team.
inline Share share_of(Member member, Range rows, Cut cut = {}) {
  if (member.size == 1) return {rows};
  const Index in_half = member.size / cut.halves;
  const Index rank = member.rank % in_half;
  return {rows.part(rank / cut.parts, in_half / cut.parts), cut, member.rank / in_half,
          rank % cut.parts};
}

}  // namespace fusemlp
