// Tries each way to give a run of stages to the second thread, and works out its timetable.
#include "parallel/pipeline.hpp"

#include <utility>

namespace fusemlp {
namespace {

// Only this many places to cut are tried, so that a very deep network is planned quickly.
constexpr Index kMostCuts = 32;

// Gives the second thread a range of half stages. Returns the pipeline, as yet without tasks, and
// the cycles of each of its parts.
std::pair<Pipeline, std::vector<StageCycles>> divided(std::span<const StageCycles> stages,
                                                      Range second) {
  Pipeline pipeline;
  std::vector<StageCycles> cycles;
  const auto owner = [&](Index half) { return half >= second.begin && half < second.end ? 1 : 0; };
  for (Index stage = 0; stage < std::ssize(stages); ++stage) {
    const Index halves = owner(2 * stage) == owner(2 * stage + 1) ? 1 : 2;
    for (Index half = 0; half < halves; ++half) {
      pipeline.parts.push_back({stage, owner(2 * stage + half), halves, half});
      if (pipeline.parts.back().owner == 1) pipeline.tail = std::ssize(pipeline.parts);
      StageCycles& own = cycles.emplace_back(stages[stage]);
      for (Index* time : {&own.forward, &own.backward, &own.update}) *time /= halves;
      if (half == 1) own.input_crossing = own.input_crossing / 2 + own.output_crossing;
    }
  }
  return {std::move(pipeline), std::move(cycles)};
}

// Lists the tasks of one slice, each with its cycles.
std::vector<std::pair<PipelineTask, Index>> tasks_of(Index slice,
                                                     std::span<const StageCycles> parts,
                                                     Pipeline& pipeline) {
  const Index count = std::ssize(parts);
  std::vector<std::pair<PipelineTask, Index>> tasks;
  Index last_part = 0;
  for (Index move = 0; move <= 2 * count; ++move) {
    const Index part = std::min({move, 2 * count - move, count - 1});
    const Index thread = pipeline.parts[part].owner;
    if (tasks.empty() || tasks.back().first.thread != thread) {
      const Index crossing = tasks.empty() ? 0 : parts[std::max(part, last_part)].input_crossing;
      tasks.push_back({{thread, slice, {move, move}}, crossing});
      pipeline.crossing += crossing / 2;
    }
    ++tasks.back().first.moves.end;
    if (move != count)
      tasks.back().second += move < count ? parts[part].forward : parts[part].backward;
    last_part = part;
  }
  return tasks;
}

// Orders the tasks by always taking the one that can start first, and adds the updates.
// The threads are free from the given times on, which it advances to the end of the step.
Pipeline timetable(std::span<const StageCycles> parts, Pipeline pipeline, Index slices,
                   std::array<Index, 2>& thread_free) {
  const Index began = std::ranges::max(thread_free);
  const auto add_updates = [&](Range which) {
    for (Index part = which.begin; part < which.end; ++part)
      thread_free[pipeline.parts[part].owner] += parts[part].update;
  };
  std::array<std::vector<std::pair<PipelineTask, Index>>, 2> waiting;
  for (Index slice = 0; slice < slices; ++slice) waiting[slice] = tasks_of(slice, parts, pipeline);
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
    const PipelineTask& taken = pipeline.tasks.emplace_back(task(slice));
    slice_ready[slice] = thread_free[taken.thread] =
        start(slice) + waiting[slice][next[slice]].second;
    ++next[slice];
    if (slice == slices - 1 && pipeline.ends_tail(taken))
      add_updates({pipeline.tail, std::ssize(parts)});
  }
  const auto handed_over =
      std::ranges::find(pipeline.parts, 1, &PipelinePart::owner) - pipeline.parts.begin();
  const Index next_step = thread_free[1] + parts[handed_over].update;
  add_updates({0, pipeline.tail});
  thread_free[0] = std::max(thread_free[0], next_step);
  pipeline.cycles = std::ranges::max(thread_free) - began;
  return pipeline;
}

}  // namespace

Pipeline best_pipeline(std::span<const StageCycles> stages, Index slices) {
  // A cut counts the half stages before it.
  std::vector<Index> all_cuts;
  for (Index stage = 0; stage < std::ssize(stages); ++stage) {
    if (stage > 0 && stages[stage].may_start_run) all_cuts.push_back(2 * stage);
    if (stages[stage].may_split) all_cuts.push_back(2 * stage + 1);
  }
  all_cuts.push_back(2 * std::ssize(stages));
  std::vector<Index> cuts;
  const Index step = ceil_div(std::ssize(all_cuts), kMostCuts);
  for (Index i = 0; i < std::ssize(all_cuts); i += step) cuts.push_back(all_cuts[i]);
  Pipeline best;
  for (std::size_t first = 0; first < cuts.size(); ++first) {
    for (std::size_t last = first + 1; last < cuts.size(); ++last) {
      const auto [untimed, parts] = divided(stages, {cuts[first], cuts[last]});
      // Steps overlap, so the second one shows the lasting rate.
      std::array<Index, 2> thread_free{};
      timetable(parts, untimed, slices, thread_free);
      Pipeline pipeline = timetable(parts, untimed, slices, thread_free);
      if (best.tasks.empty() || pipeline.cycles < best.cycles) best = std::move(pipeline);
    }
  }
  return best;
}

}  // namespace fusemlp
