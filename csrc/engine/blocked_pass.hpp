// Takes a batch through a small network in blocks, when its forward and backward passes are
// separate calls.
//
// With derivatives, a batch's nodes are far larger than the caches. Each block therefore goes
// through all the stages at once. It keeps its values for the backward pass, but the blocks of a
// shard take turns with one set of gradients, which stays in the cache.
#pragma once

#include "engine/batch.hpp"
#include "optim/parameter_passes.hpp"

namespace fusemlp {

template <class T>
class BlockedPass {
 public:
  // Says whether a batch of so many points is worth cutting up.
  static bool suits(const ModelSpec& model, Index points) {
    const auto tensors = tensors_of(model);
    return model.taylor.size() > 1 && points >= 2 && points * model.taylor.size() >= kBlockRows &&
           model.bytes() <= machine::kMostShardedModel &&
           std::ranges::none_of(tensors, &Tensor::updates_sparsely);
  }

  BlockedPass(const ModelSpec& model, Index points, bool input_gradient) : model_(model) {
    const Index least = std::min(ceil_div(points * model.taylor.size(), kBlockRows), points);
    const auto shards = static_cast<Index>(
        std::bit_floor<std::size_t>(std::clamp<Index>(least / 2, 2, kMostShards)));
    blocks_in_shard_ = ceil_div(least, shards);
    const Index size = ceil_div(points, shards * blocks_in_shard_);
    for (Index shard = 0; shard < shards; ++shard) {
      const Network<T>& first = blocks_.emplace_back(model, size, input_gradient, 0);
      for (Index i = 1; i < blocks_in_shard_; ++i)
        blocks_.emplace_back(model, size, input_gradient, 0, &first);
    }
    sums_ = Buffer<T>(shards, model.size);
  }

  // Returns whether the inputs were finite.
  bool forward(const Source& inputs, const Pass& pass, void* outputs, const Threads& threads) {
    std::atomic<bool> finite = true;
    run_team(grow(pass.rows, threads), threads, [&](Worker& worker) {
      for_each_block(pass, worker, [&](Index block, Index first, const Pass& own) {
        Network<T>& network = blocks_[block];
        Worker alone;
        if (!network.forward(inputs, {nullptr, first}, own, {0, own.rows}, {}, alone,
                             workspaces_[worker.index]))
          finite = false;
        copy_out<T>(network.output().value, {0, own.rows}, model_.outputs(), outputs, first);
      });
    });
    return finite;
  }

  // Gives the batch's gradient to updater(worker), unless the outputs' gradient is not finite.
  // Returns whether it was.
  template <class MakeUpdater>
  bool backward(const Source& gradient, const Pass& pass, void* input_gradient,
                const ParameterPasses<T>& passes, const MakeUpdater& updater,
                const Threads& threads) {
    std::atomic<bool> finite = true;
    run_team(grow(pass.rows, threads), threads, [&](Worker& worker) {
      for_each_block(pass, worker, [&](Index block, Index first, const Pass& own) {
        Network<T>& network = blocks_[block];
        Workspace<T>& workspace = workspaces_[worker.index];
        const Range rows{0, own.rows};
        Worker alone;
        if (!gather<T>(gradient, {nullptr, first}, rows, network.output().gradient)) finite = false;
        network.backward(own, rows, {}, alone, workspace);
        const Updater<T> sums(sums_.at(block / blocks_in_shard_), block % blocks_in_shard_ > 0);
        network.update(own.rows, sums, {}, alone, workspace);
        if (input_gradient != nullptr)
          copy_out<T>(network.input().gradient, rows, model_.inputs, input_gradient, first);
      });
      worker.wait();
      if (finite) passes.apply(sums_, shards(), 1, updater(worker), worker);
    });
    return finite;
  }

 private:
  // A block's rows, one for each term of each point. Its nodes should fit in L2.
  static constexpr Index kBlockRows = 240;
  static constexpr Index kMostShards = 16;

  [[nodiscard]] Index shards() const { return std::ssize(blocks_) / blocks_in_shard_; }

  // Returns the size of the team, each of whose threads then has a workspace.
  Index grow(Index points, const Threads& threads) {
    const Index cycles = points * blocks_[0].row_cycles();
    const Index team = std::min(threads.for_work(cycles, machine::kCallCyclesPerThread), shards());
    while (std::ssize(workspaces_) < team) {
      workspaces_.push_back(blocks_[0].make_workspace());
      workspaces_.back().dense.skips_zeros = false;
    }
    return team;
  }

  // Calls body(block, its first point, its pass) for the blocks of this thread's shards.
  template <class Body>
  void for_each_block(const Pass& pass, Rank rank, const Body& body) const {
    const Range own = rank.part_of({0, shards()});
    for (Index block = own.begin * blocks_in_shard_; block < own.end * blocks_in_shard_; ++block) {
      const Range points = Range{0, pass.rows}.part(block, std::ssize(blocks_), 1);
      Pass part = pass;
      part.rows = points.size();
      part.first_row += points.begin;
      body(block, points.begin, part);
    }
  }

  const ModelSpec& model_;
  Index blocks_in_shard_ = 0;
  std::deque<Network<T>> blocks_;
  // Each shard has a row, with the gradient of its blocks.
  Buffer<T> sums_;
  std::vector<Workspace<T>> workspaces_;
};

}  // namespace fusemlp
