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
    const Index thread = pipeline.owners[stage];
    if (tasks.empty() || tasks.back().first.thread != thread) {
      const Index crossing = tasks.empty() ? 0 : stages[std::max(stage, last_stage)].crossing;
      tasks.push_back({{thread, slice, {move, move}}, crossing});
      pipeline.crossing += crossing / 2;
    }
    ++tasks.back().first.moves.end;
    if (move != count)
      tasks.back().second += move < count ? stages[stage].forward : stages[stage].backward;
    last_stage = stage;
  }
  return tasks;
}

// Orders the tasks by always taking the one that can start first, and adds the update.
// The threads are free from the given times on, which it advances to the end of the step.
Pipeline timetable(std::span<const StageCycles> stages, std::vector<Index> owners, Index slices,
                   std::array<Index, 2>& thread_free) {
  const Index began = std::ranges::max(thread_free);
  Pipeline pipeline{std::move(owners), {}};
  std::array<std::vector<std::pair<PipelineTask, Index>>, 2> waiting;
  for (Index slice = 0; slice < slices; ++slice) waiting[slice] = tasks_of(slice, stages, pipeline);
  std::array<std::size_t, 2> next{};
  std::array<Index, 2> slice_ready{};
  const auto task = [&](int slice) { return waiting[slice][next[slice]].first; };
  const auto start = [&](int slice) {
    return std::max(slice_ready[slice], thread_free[task(slice).thread]);
  };
  const auto is_left = [&](int slice) { return next[slice] < waiting[slice].size(); };
  while (is_left(0) || is_left(1)) {
    const int slice =
        !is_left(0) || (is_left(1) && next[1] < next[0] && start(1) < start(0)) ? 1 : 0;
    pipeline.tasks.push_back(task(slice));
    slice_ready[slice] = thread_free[task(slice).thread] =
        start(slice) + waiting[slice][next[slice]].second;
    ++next[slice];
  }
  const auto handed_over = std::ranges::find(pipeline.owners, 1) - pipeline.owners.begin();
  const Index next_step = thread_free[1] + stages[handed_over].update;
  for (std::size_t stage = 0; stage < stages.size(); ++stage)
    thread_free[pipeline.owners[stage]] += stages[stage].update;
  thread_free[0] = std::max(thread_free[0], next_step);
  pipeline.cycles = std::ranges::max(thread_free) - began;
  return pipeline;
}

}  // namespace

Pipeline best_pipeline(std::span<const StageCycles> stages, Index slices) {
  const Index count = std::ssize(stages);
  std::vector<Index> all_cuts;
  for (Index stage = 1; stage <= count; ++stage) {
    if (stage == count || stages[stage].may_start_run) all_cuts.push_back(stage);
  }
  std::vector<Index> cuts;
  const Index step = ceil_div(std::ssize(all_cuts), kMostCuts);
  for (Index i = 0; i < std::ssize(all_cuts); i += step) cuts.push_back(all_cuts[i]);
  Pipeline best;
  for (std::size_t first = 0; first < cuts.size(); ++first) {
    for (std::size_t last = first + 1; last < cuts.size(); ++last) {
      std::vector<Index> owners(count);
      std::fill(owners.begin() + cuts[first], owners.begin() + cuts[last], 1);
      // Steps overlap, so the second one shows the lasting rate.
      std::array<Index, 2> thread_free{};
      timetable(stages, owners, slices, thread_free);
      Pipeline pipeline = timetable(stages, std::move(owners), slices, thread_free);
      if (best.tasks.empty() || pipeline.cycles < best.cycles) best = std::move(pipeline);
    }
  }
  return best;
}

}  // namespace fusemlp
