// Runs rows through a model without changing it. Any number of threads may call at once.
#pragma once

#include <pthread.h>

#include <mutex>

#include "engine/batch.hpp"

namespace fusemlp {

enum class Answer : std::uint8_t { kNode, kProbabilities, kCosts, kInputGradients };

template <class T>
class Evaluator {
 public:
  // For Answer::kNode, `node` counts from the input, which is 0.
  Evaluator(const Model<T>& model, const CostSpec& cost, Answer answer, Index node)
      : model_(model), cost_(cost), answer_(answer), node_(node) {
    Index widest = 0;
    for (const StageSpec& stage : model.stages) widest = std::max(widest, stage.width);
    // A block's rows share each pass over the weights, but should stay in L2 between stages.
    const Index fitting = (Index{1} << 18U) / Index{sizeof(T)} / std::max(widest, model.inputs);
    block_rows_ = std::clamp<Index>(fitting / 48, 2, 4) * 48;
    if (node < 0 || node > std::ssize(model.stages)) throw std::out_of_range("No such node.");
    if (answer == Answer::kProbabilities && !Head<T>(cost_, model.outputs(), 1).has_link()) {
      throw std::invalid_argument("This output has no probabilities.");
    }
  }

  [[nodiscard]] const Model<T>& model() const { return model_; }
  [[nodiscard]] bool needs_targets() const { return answer_ >= Answer::kCosts; }
  [[nodiscard]] Index target_width() const { return cost_.target_width; }

  [[nodiscard]] Index width() const {
    if (answer_ == Answer::kCosts) return 1;
    if (answer_ == Answer::kProbabilities) return model_.outputs();
    return answer_ == Answer::kInputGradients || node_ == 0 ? model_.inputs
                                                            : model_.stages[node_ - 1].width;
  }

  // Fills `result`, which is packed. Returns whether the input was finite.
  bool run(const Source& inputs, const Source& targets, const Threads& threads, T* result) {
    const Index rows = inputs.rows;
    Lease first(*this, inputs, rows);
    // Weights that overflow one core's L2 cost about 4 cycles a cache line to fetch.
    const Index bytes = model_.size * Index{sizeof(T)};
    const bool is_large = bytes > Index{768} * 1024;
    const Index cycles = (rows + 2) * first.desk->row_cycles + (is_large ? bytes / 16 : 0);
    // Starting a team takes a few microseconds.
    const Index team = threads.for_work(cycles, 16000);
    const Request request{inputs, targets, result};
    if (team == 1) {
      bool finite = true;
      run_team(1, [&](Worker& /*worker*/) {
        for (Index row = 0; row < rows; row += block_rows_) {
          finite &= run_alone(*first.desk, request, Range{0, rows}.block(row, block_rows_));
        }
      });
      return finite;
    }
    std::deque<Lease> others;
    for (Index rank = 1; rank < team; ++rank) others.emplace_back(*this, inputs, rows);
    const auto desk = [&](Index rank) -> Desk& {
      return *(rank == 0 ? first : others[rank - 1]).desk;
    };
    std::atomic<bool> finite = true;
    // Few rows and many weights: the team shares one desk, and each thread reads a part of them.
    const bool few = answer_ != Answer::kInputGradients && rows <= block_rows_ && is_large;
    const auto plan = first.desk->batch.network.plan(rows, team, few ? 1 : 0);
    const Index size = std::min(block_rows_, ceil_div(rows, team));
    std::atomic<Index> next = 0;
    run_team(team, [&](Worker& worker) {
      if (few && worker.size == team) {
        if (!run_block(*first.desk, desk(worker.rank), request, {0, rows}, &plan, worker)) {
          finite = false;
        }
        return;
      }
      // Each thread has a block of its own to start with, so that a repeated call finds warm
      // caches.
      for (Index block = worker.rank; block * size < rows; block = worker.size + next++) {
        if (!run_alone(desk(worker.rank), request, Range{0, rows}.block(block * size, size))) {
          finite = false;
        }
      }
    });
    return finite;
  }

 private:
  // The buffers for one block of rows, and one thread's scratch.
  struct Desk {
    Desk(const Evaluator& owner, Index rows, bool sparse)
        : rows(rows),
          sparse(sparse),
          batch(owner.model_, rows, owner.needs_targets() ? owner.cost_.target_width : 0,
                owner.answer_ == Answer::kInputGradients ? Backward::kInputs : Backward::kNone,
                sparse),
          hand(batch.network, owner.cost_, owner.model_.outputs(), kHeadRows),
          results(rows, owner.model_.outputs()),
          row_cycles(batch.network.row_cycles()) {}

    static constexpr Index kHeadRows = 4;  // a middle way between one row and many
    Index rows;
    bool sparse;
    Batch<T> batch;
    Hand<T> hand;
    Buffer<T> results;
    Index row_cycles;
  };

  // Takes a desk from the pool, or makes one, and puts it back at the end.
  struct Lease {
    Lease(Evaluator& owner, const Source& inputs, Index rows) : owner(owner) {
      rows =
          std::min(std::bit_ceil<std::size_t>(rows), static_cast<std::size_t>(owner.block_rows_));
      {
        const std::lock_guard lock(pool_mutex());
        if (!owner.pool_.empty()) {
          desk = std::move(owner.pool_.front());
          owner.pool_.erase(owner.pool_.begin());
        }
      }
      if (!desk || desk->rows < rows || desk->sparse != inputs.is_sparse()) {
        desk = std::make_unique<Desk>(owner, rows, inputs.is_sparse());
      }
    }
    ~Lease() {
      const std::lock_guard lock(pool_mutex());
      owner.pool_.insert(owner.pool_.begin(), std::move(desk));
    }
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;

    Evaluator& owner;
    std::unique_ptr<Desk> desk;
  };

  // Held across a fork, so that a child never inherits it locked.
  static std::mutex& pool_mutex() {
    static std::mutex mutex;
    [[maybe_unused]] static const int handler =
        pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
    return mutex;
  }

  struct Request {
    const Source& inputs;
    const Source& targets;
    T* result;
  };

  bool run_alone(Desk& desk, const Request& request, Range block) const {
    std::atomic<Index> unused;
    Worker alone({}, unused);
    return run_block(desk, desk, request, block, nullptr, alone);
  }

  // The buffers are those of `shared`, and the scratch is that of `own`.
  bool run_block(Desk& shared, Desk& own, const Request& request, Range block,
                 const typename Network<T>::Plan* plan, Worker& worker) const {
    Network<T>& network = shared.batch.network;
    const Step step{.rows = block.size()};
    const Range rows = share_of(worker, {0, step.rows}).rows;
    const Selection selection{nullptr, block.begin};
    const bool finite =
        network.forward(request.inputs, selection, step, rows, plan, worker, *own.hand.workspace);
    Node<T>& output = network.output();
    const HeadBatch<T> batch =
        shared.batch.for_head(output.has_gradient ? output.gradient : shared.results, 1);
    Matrix<T> answer = network.node(node_).value;
    if (answer_ == Answer::kProbabilities) {
      own.hand.head.link(batch, rows);
      answer = batch.results;
    } else if (needs_targets()) {
      gather<T>(request.targets, selection, rows, batch.targets);
      own.hand.head.cost(batch, rows);
      answer = {batch.costs, 1};
    }
    if (answer_ == Answer::kInputGradients) {
      network.backward(step, rows, nullptr, worker, *own.hand.workspace);
      answer = network.input().gradient;
    }
    const Index count = width();
    for (Index row = rows.begin; row < rows.end; ++row) {
      std::copy_n(answer.at(row), count, request.result + (block.begin + row) * count);
    }
    return finite;
  }

  const Model<T>& model_;
  CostSpec cost_;
  Answer answer_;
  Index node_;
  Index block_rows_;
  std::vector<std::unique_ptr<Desk>> pool_;
};

}  // namespace fusemlp
