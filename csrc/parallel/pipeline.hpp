// Divides the stages of a network between two threads, so that no weights move between their cores.
//
// The first thread owns the first and the last stages, and the second owns those between. The batch
// is cut into two slices of rows, which follow each other forwards and backwards through the
// stages. With the stages in that order, a thread waits for little more than one slice's first few
// stages.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "parallel/team.hpp"

namespace fusemlp {

// The estimated cycles of a stage for a whole batch.
struct StageCycles {
  Index forward;
  Index backward;
  Index update;
  // This is the time that its input, or the gradient by that, takes to move between the cores.
  Index crossing;
  // The second thread's stages begin and end only at a stage that has this set.
  bool may_start_run;
  // If this is set, each thread may take one slice through the stage, and update half its weights,
  // which then take this time to move.
  bool may_share;
  Index sharing;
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
  // Each stage belongs to a thread, or to kAllThreads.
  std::vector<Index> owners;
  // Each thread does its tasks in this order. In a stage that one thread owns, the first slice
  // comes before the second.
  std::vector<PipelineTask> tasks;
  // These are estimates of a step's time, and of the part of it that data spends crossing.
  Index cycles = 0;
  Index crossing = 0;
};

// Returns the fastest pipeline by the estimates, which has no tasks if there is none. If it
// `shares`, one stage belongs to both threads, which evens out an odd number of large stages.
Pipeline best_pipeline(std::span<const StageCycles> stages, bool shares);

}  // namespace fusemlp
