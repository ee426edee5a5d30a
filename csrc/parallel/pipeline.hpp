// Divides the stages of a network between two threads, so that no weights move between their cores.
//
// The first thread owns the first and the last stages, and the second owns those between. The batch
// goes through them whole, or as two slices of rows that follow each other. Two slices leave the
// threads less idle, but each transposes the weights again. The first thread starts the next step
// while the second still updates its weights.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "parallel/team.hpp"

namespace fusemlp {

// The estimated cycles of a stage. The update is for the whole batch, and the rest for one slice.
struct StageCycles {
  Index forward;
  Index backward;
  Index update;
  // This is the time that its input, or the gradient by that, takes to move between the cores.
  Index crossing;
  // The second thread's stages begin and end only at a stage that has this set.
  bool may_start_run;
};

// A slice takes 2 n + 1 moves through n stages: each stage forwards, the cost, and each backwards.
// A task is some moves in a row that one thread makes.
struct PipelineTask {
  Index thread;
  Index slice;
  Range moves;

  bool operator==(const PipelineTask&) const = default;
};

struct Pipeline {
  // Each stage belongs to thread 0 or 1.
  std::vector<Index> owners;
  // Each thread does its tasks in this order. In a stage that one thread owns, the first slice
  // comes before the second.
  std::vector<PipelineTask> tasks;
  // These are estimates of a step's time, and of the part of it that data spends crossing.
  Index cycles = 0;
  Index crossing = 0;
};

// Returns the fastest pipeline by the estimates, which has no tasks if there is none.
Pipeline best_pipeline(std::span<const StageCycles> stages, Index slices);

}  // namespace fusemlp
