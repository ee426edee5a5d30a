// Divides the stages of a network between two threads, so that no weights move between their cores.
//
// The first thread owns the first and the last stages, and the second owns those between. Where
// whole stages would give one thread much more work, a dense stage is split by its inputs: one
// thread begins its sums, and the other continues them. The batch goes through the stages whole, or
// as two slices of rows that follow each other. The first thread starts the next step while the
// second still updates its weights.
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
  // These are the times that its input and its output, or their gradients, take to move between the
  // cores.
  Index input_crossing;
  Index output_crossing;
  // The second thread's stages begin and end only at a stage that has this set.
  bool may_start_run;
  bool may_split;
};

// A stage that one thread owns, or one of the two `halves` of a stage's inputs.
struct PipelinePart {
  Index stage;
  Index owner;
  Index halves = 1;
  Index half = 0;

  bool operator==(const PipelinePart&) const = default;
};

// A slice takes 2 n + 1 moves through n parts: each part forwards, the cost, and each backwards.
// A task is some moves in a row that one thread makes.
struct PipelineTask {
  Index thread;
  Index slice;
  Range moves;

  bool operator==(const PipelineTask&) const = default;
};

struct Pipeline {
  std::vector<PipelinePart> parts;
  // Each thread does its tasks in this order. In each part, the first slice comes before the
  // second.
  std::vector<PipelineTask> tasks;
  // The first thread owns the parts from this one on, which may be none.
  Index tail = 0;
  // These are estimates of a step's time, and of the part of it that data spends crossing.
  Index cycles = 0;
  Index crossing = 0;

  [[nodiscard]] Index slices() const { return tasks.back().slice + 1; }
  // Says whether a task is the last one of a step that goes through the tail.
  [[nodiscard]] bool ends_tail(const PipelineTask& task) const {
    return task.thread == 0 && task.slice == slices() - 1 && task.moves.begin == tail;
  }
  bool operator==(const Pipeline&) const = default;
};

// Returns the fastest pipeline by the estimates, which has no tasks if there is none.
Pipeline best_pipeline(std::span<const StageCycles> stages, Index slices);

}  // namespace fusemlp
