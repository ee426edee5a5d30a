// Tries each way to give a run of stages to the second thread, and works out its timetable.
#include "parallel/pipeline.hpp"

#include <utility>

namespace fusemlp {
namespace {

// Only this many places to cut are tried, so that a very deep network is planned quickly.
constexpr Index kMostCuts = 24;

// Lists the tasks of one slice, each with its cycles.
std::vector<std::pair<PipelineTask, Index>> tasks_of(Index slice,
                                                     std::span<const StageCycles> stages,
                                                     Pipeline& pipeline) {
  const Index count = std::ssize(stages);
  std::vector<std::pair<PipelineTask, Index>> tasks;
  Index last_stage = 0;
  for (Index move = 0; move <= 2 * count; ++move) {
    const Index stage = std::min({move, 2 * count - move, count - 1});
    const Index thread = pipeline.owners[stage] == kAllThreads ? slice : pipeline.owners[stage];
    if (tasks.empty() || tasks.back().first.thread != thread) {
      const Index crossing = tasks.empty() ? 0 : stages[std::max(stage, last_stage)].crossing / 2;
      tasks.push_back({{thread, slice, {move, move}}, crossing});
      pipeline.crossing += crossing / 2;
    }
    ++tasks.back().first.moves.end;
    if (move != count)
      tasks.back().second += (move < count ? stages[stage].forward : stages[stage].backward) / 2;
    last_stage = stage;
  }
  return tasks;
}

// Orders the tasks by always taking the one that can start first, and adds the update.
Pipeline timetable(std::span<const StageCycles> stages, std::vector<Index> owners) {
  Pipeline pipeline{std::move(owners), {}};
  const std::array waiting{tasks_of(0, stages, pipeline), tasks_of(1, stages, pipeline)};
  std::array<std::size_t, 2> next{};
  std::array<Index, 2> slice_ready{};
  std::array<Index, 2> thread_free{};
  const auto task = [&](int slice) { return waiting[slice][next[slice]].first; };
  const auto start = [&](int slice) {
    return std::max(slice_ready[slice], thread_free[task(slice).thread]);
  };
  // The second slice may not pass the first through a stage of one thread's own.
  const auto is_behind = [&] {
    const PipelineTask second = task(1);
    return second.moves.end <= task(0).moves.begin ||
           (second.thread != task(0).thread && second.moves.end <= task(0).moves.end);
  };
  while (next[1] < waiting[1].size()) {
    const int slice = next[0] == waiting[0].size() || (is_behind() && start(1) < start(0)) ? 1 : 0;
    pipeline.tasks.push_back(task(slice));
    slice_ready[slice] = thread_free[task(slice).thread] =
        start(slice) + waiting[slice][next[slice]].second;
    ++next[slice];
  }
  Index shared = 0;
  for (std::size_t stage = 0; stage < stages.size(); ++stage) {
    if (const Index owner = pipeline.owners[stage]; owner != kAllThreads) {
      thread_free[owner] += stages[stage].update;
    } else {
      shared += stages[stage].update / 2 + stages[stage].sharing;
      pipeline.crossing += stages[stage].sharing;
    }
  }
  pipeline.cycles = std::ranges::max(thread_free) + shared;
  return pipeline;
}

}  // namespace

Pipeline best_pipeline(std::span<const StageCycles> stages, bool shares) {
  const Index count = std::ssize(stages);
  std::vector<Index> all_cuts;
  for (Index stage = 1; stage <= count; ++stage) {
    if (stage == count || stages[stage].may_start_run) all_cuts.push_back(stage);
  }
  std::vector<Index> cuts;
  const Index step = ceil_div(std::ssize(all_cuts), kMostCuts);
  for (Index i = 0; i < std::ssize(all_cuts); i += step) cuts.push_back(all_cuts[i]);
  Pipeline best;
  const auto consider = [&](Range second, Range shared) {
    std::vector<Index> owners(count);
    std::fill(owners.begin() + second.begin, owners.begin() + second.end, 1);
    for (Index stage = shared.begin; stage < shared.end; ++stage) {
      if (!stages[stage].may_share) return;
      owners[stage] = kAllThreads;
    }
    Pipeline pipeline = timetable(stages, std::move(owners));
    if (best.tasks.empty() || pipeline.cycles < best.cycles) best = std::move(pipeline);
  };
  for (std::size_t first = 0; first < cuts.size(); ++first) {
    for (std::size_t last = first + 1; last < cuts.size(); ++last) {
      const Range second{cuts[first], cuts[last]};
      if (!shares) {
        consider(second, {});
      } else if (last > first + 1 && step == 1) {
        consider(second, {cuts[first], cuts[first + 1]});
        consider(second, {cuts[last - 1], cuts[last]});
      }
    }
  }
  return best;
}

}  // namespace fusemlp
