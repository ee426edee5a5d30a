// How a team divides the stages of a network.
#pragma once

#include <vector>

#include "parallel/partition.hpp"
#include "parallel/pipeline.hpp"

namespace fusemlp {

// A plan holds for a team of one size. An empty one divides every stage by rows.
struct Plan {
  std::vector<Partition> partitions;
  // A pipeline takes the place of the partitions. Each tensor is then read by one thread, mostly.
  Pipeline pipeline;
  std::vector<Index> tensor_owners;
  // Each thread reads about this many bytes in a step that another has written.
  Index crossing_bytes = 0;

  [[nodiscard]] bool empty() const { return partitions.empty(); }
  [[nodiscard]] bool is_pipeline() const { return !pipeline.tasks.empty(); }
  Partition operator[](std::size_t stage) const {
    return empty() ? Partition{} : partitions[stage];
  }
  bool operator==(const Plan&) const = default;
};

// One way to divide a step among threads. All strategies give the same bits.
struct Strategy {
  Index team = 1;
  Plan plan;
  // If this is set, each thread's share follows its measured speed.
  bool follows_speeds = false;

  bool operator==(const Strategy&) const = default;
};

}  // namespace fusemlp
