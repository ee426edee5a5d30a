// Runs a step of a network as the pipeline of two threads that parallel/pipeline.hpp describes.
#pragma once

#include "base/platform.hpp"
#include "engine/network.hpp"

namespace fusemlp {

template <class T>
class PipelinedPass {
 public:
  // Returns the plan for a batch of so many rows, which is no pipeline if the network is too
  // shallow. It allocates what the stages need for it.
  static Plan plan(Network<T>& network, Index tensors, Index rows, Index slices, bool may_split) {
    Plan plan;
    plan.pipeline = best_pipeline(estimated_cycles(network, rows, slices, may_split), slices);
    plan.tensor_owners.resize(tensors);
    plan.crossing_bytes = plan.pipeline.crossing / machine::kCrossingLine * kCacheLine;
    for (const PipelinePart& part : plan.pipeline.parts) {
      Stage<T>& stage = *network.stages()[part.stage];
      stage.reserve_for_pipeline(slice_of(part, {}));
      for (const Tensor& tensor : stage.spec().tensors)
        plan.tensor_owners[tensor.number] = part.owner;
    }
    return plan;
  }

  // This is one thread's part of one step.
  PipelinedPass(Network<T>& network, const Pipeline& pipeline, Worker& worker,
                Workspace<T>& workspace)
      : stages_(network.stages()),
        pipeline_(pipeline),
        count_(std::ssize(pipeline.parts)),
        worker_(worker),
        workspace_(workspace) {}

  // Does this thread's tasks. It calls gather(rows) before a slice's first move and cost(rows) for
  // the move in the middle, and tail_is_done() once the tail may be updated. `moves_made` counts
  // each slice's moves, and is 0 between steps.
  template <class Gather, class Cost, class TailIsDone>
  void propagate(const Pass& pass, std::array<Counter, 2>& moves_made, const Gather& gather,
                 const Cost& cost, const TailIsDone& tail_is_done) {
    const Index cut = std::min(std::max(pass.rows / pipeline_.slices(), kSampledRows), pass.rows);
    for (const PipelineTask& task : pipeline_.tasks) {
      if (task.thread != worker_.index) continue;
      const Range rows = task.slice == 0 ? Range{0, cut} : Range{cut, pass.rows};
      Counter& made = moves_made[task.slice];
      prefetch_to_hand_over(task.moves.end, rows);
      if (task.moves.begin == 0) {
        gather(rows);
      } else {
        while (prepared_ > 0 && made.count.load(std::memory_order_relaxed) < task.moves.begin)
          prepare_from(prepared_ - 1, pass);
        worker_.wait_for(made, task.moves.begin);
      }
      for (Index move = task.moves.begin; move < task.moves.end; ++move)
        move == count_ ? cost(rows) : make_move(move, pass, rows);
      worker_.publish(made, task.moves.end % (2 * count_ + 1));
      if (pipeline_.ends_tail(task)) tail_is_done();
    }
  }

  // Updates the tail, while the second thread is still in its backward pass.
  void update_tail(Index rows, const Updater<T>& updater) {
    for (Index part = pipeline_.tail; part < count_; ++part) update_own(part, rows, updater);
  }

  // Updates the parts that this thread owns, without waiting for the other. The second thread's
  // first part is its only one that reads what the first thread writes at the start of a step. So
  // if this update `ends_step`, the first thread may begin the next step as soon as that part is
  // done.
  void update(Index rows, const Updater<T>& updater, bool skips_tail, bool ends_step) {
    const bool shares_some =
        std::ranges::any_of(stages_, [](const auto& stage) { return is_shared(*stage); });
    for (Index part = 0; part < (skips_tail ? pipeline_.tail : count_); ++part) {
      if (update_own(part, rows, updater) && ends_step && !shares_some && worker_.index == 1)
        worker_.arrive();
    }
    if (!shares_some) return;
    worker_.wait();
    for (const auto& stage : stages_) {
      if (is_shared(*stage)) stage->update(rows, updater, worker_, {}, workspace_);
    }
  }

 private:
  // A sparse update divides the inputs among all the threads, whichever has run the stage.
  static bool is_shared(const Stage<T>& stage) {
    return std::ranges::any_of(stage.spec().tensors, &Tensor::updates_sparsely);
  }

  static Slice slice_of(const PipelinePart& part, Range rows) {
    return {.rows = rows, .partition = {part.halves}, .half = part.half, .is_pipelined = true};
  }

  static std::vector<StageCycles> estimated_cycles(Network<T>& network, Index rows, Index slices,
                                                   bool may_split) {
    using namespace machine;
    const auto crossing = [&](Index width) {
      return rows * width / kLineItems<T> * kCrossingLine / slices;
    };
    std::vector<StageCycles> cycles;
    for (const auto& stage : network.stages()) {
      const ProductShape shape = stage->shape().value_or(ProductShape{});
      const Index pass = rows * stage->cycles();
      // The optimizer and the transposition of the weights cost about as much as an exponential.
      const Index per_weights = kSmoothVector * shape.inputs * shape.units * kBytes<T>;
      cycles.push_back({
          .forward = pass / slices,
          .backward = stage->has_backward() ? pass / slices : 0,
          .update = stage->spec().learns() ? pass + per_weights / vector_bytes() : 0,
          .input_crossing = crossing(stage->input().width),
          .output_crossing = crossing(shape.units),
          .may_start_run = stage->spec().kind == kinds::kAffine.name && !stage->input().is_sparse,
          // Only an integer product reads all the rows, and its sums cannot be continued.
          .may_split = may_split && shape.inputs >= 4 * kLineItems<T> && !stage->reads_all_rows() &&
                       !is_shared(*stage),
      });
    }
    cycles.front().forward += rows * kRowOverhead / slices;
    return cycles;
  }

  // Takes the rows that a move will read back from the other core's cache, so that this thread can
  // write them without waiting.
  void prefetch_to_hand_over(Index move, Range rows) const {
    if (move > 2 * count_) return;
    const bool is_forward = move < count_;
    const Index stage = pipeline_.parts[is_forward ? move : 2 * count_ - move].stage;
    const Node<T>& node = is_forward ? stages_[stage]->input() : stages_[stage]->output();
    if (!is_forward && !node.has_gradient) return;
    const Matrix<T> matrix = is_forward ? node.value : node.gradient;
    for (const T* line = matrix.at(rows.begin); line < matrix.at(rows.end); line += kLineItems<T>)
      platform::prefetch_to_write(line);
  }

  // Prepares the backward passes of this thread's parts, from the last down to the given one. A
  // thread does so while it would otherwise wait.
  void prepare_from(Index first, const Pass& pass) {
    while (prepared_ > first) {
      const PipelinePart& part = pipeline_.parts[--prepared_];
      if (part.owner == worker_.index)
        stages_[part.stage]->prepare_backward(pass, slice_of(part, {}));
    }
  }

  void make_move(Index move, const Pass& pass, Range rows) {
    const Index index = std::min(move, 2 * count_ - move);
    const PipelinePart& part = pipeline_.parts[index];
    Stage<T>& stage = *stages_[part.stage];
    if (move < count_) return stage.forward(pass, slice_of(part, rows), workspace_);
    prepare_from(index, pass);
    if (stage.has_backward()) stage.backward(pass, slice_of(part, rows), workspace_);
  }

  // Updates a part if it is this thread's alone, and returns whether it is.
  bool update_own(Index index, Index rows, const Updater<T>& updater) {
    const PipelinePart& part = pipeline_.parts[index];
    Stage<T>& stage = *stages_[part.stage];
    if (part.owner != worker_.index || is_shared(stage)) return false;
    stage.update(rows, updater, {part.half, part.halves}, {part.halves}, workspace_);
    return true;
  }

  std::span<const std::unique_ptr<Stage<T>>> stages_;
  const Pipeline& pipeline_;
  Index count_;
  // The parts from this one on are ready for their backward pass.
  Index prepared_ = count_;
  Worker& worker_;
  Workspace<T>& workspace_;
};

}  // namespace fusemlp
