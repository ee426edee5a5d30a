// A sequence of stages with the buffers for one batch, and the order in which a team runs them.
#pragma once

#include <cmath>
#include <deque>
#include <utility>

#include "base/sums.hpp"
#include "engine/model.hpp"
#include "engine/plan.hpp"
#include "kernels/gather.hpp"
#include "layers/kinds.hpp"

namespace fusemlp {

// How many nodes, from the input on, can keep a sparse batch sparse until a product takes it.
inline std::size_t count_sparse_nodes(const ModelSpec& model) {
  for (std::size_t index = 0; index < model.stages.size(); ++index) {
    const StageKind::Sparse sparse = kinds::named(model.stages[index].kind).sparse;
    if (sparse == StageKind::Sparse::kMultiplies) return index + 1;
    if (sparse == StageKind::Sparse::kNeedsDense) break;
  }
  return 0;
}

// The most rows whose dense nodes, at two buffers each, fit the budget for a batch.
inline Index rows_within_budget(const ModelSpec& model, std::size_t sparse_nodes) {
  Index items = sparse_nodes == 0 ? model.inputs : 0;
  for (std::size_t node = std::max<std::size_t>(sparse_nodes, 1); node <= model.stages.size();
       ++node) {
    items += model.stages[node - 1].width * model.taylor.size();
  }
  const Index row_bytes = 2 * items * model.item_bytes();
  return std::max<Index>(std::max(machine::kBatchBudget, model.bytes()) / row_bytes, 1);
}

// Builds a model's stages and the nodes between them, and runs passes through them. Its callers
// count the rows of the data. With derivatives, each of those is several rows to a stage.
template <class T>
class Network {
 public:
  // A node has a gradient if the input has one, or if a stage before it learns. With a `lender`,
  // which is a like network, the gradients are in that one's memory.
  Network(const ModelSpec& model, Index rows, bool input_gradient, std::size_t sparse_nodes,
          const Network* lender = nullptr)
      : model_(model), rows_(rows), terms_(model.taylor.size()), sparse_nodes_(sparse_nodes) {
    const auto lent = [&] { return lender ? &lender->nodes_[nodes_.size()] : nullptr; };
    nodes_.emplace_back(rows, model.inputs, input_gradient, sparse_nodes > 0, nullptr, lent());
    std::vector<SkipEnds<T>> skips(model.stages.size());
    std::vector<std::size_t> senders;
    for (const StageSpec& spec : model.stages) {
      const std::size_t index = nodes_.size() - 1;
      const bool is_branch = spec.kind == kinds::kBranch.name;
      const bool receives =
          is_branch || spec.kind == kinds::kJoin.name || spec.kind == kinds::kConcatenation.name;
      bool has_gradient = !is_branch && (nodes_.back().has_gradient || spec.learns());
      if (receives) {
        skips[index].start = &nodes_[senders.at(senders.size() - 1)];
        has_gradient = has_gradient || skips[index].start->has_gradient;
      }
      const Index terms = &spec == &model.stages.back() ? 1 : terms_;
      const Node<T>* reused = spec.is_in_place ? &nodes_.back() : nullptr;
      nodes_.emplace_back(rows * terms, spec.width, has_gradient, index + 1 < sparse_nodes, reused,
                          reused && reused->has_gradient ? reused : lent());
      if (receives) {
        skips[senders.back()].end = &nodes_.back();
        senders.pop_back();
      }
      if (is_branch || spec.kind == kinds::kFork.name) senders.push_back(index);
    }
    if (!senders.empty()) throw std::invalid_argument("A skip connection has no end.");
    for (std::size_t index = 0; index < model.stages.size(); ++index)
      add_stage(index, skips[index]);
  }

  Node<T>& node(Index index) { return nodes_[index]; }
  Node<T>& input() { return nodes_.front(); }
  Node<T>& output() { return nodes_.back(); }
  [[nodiscard]] std::span<const std::unique_ptr<Stage<T>>> stages() const { return stages_; }

  // Roughly the cycles that one row's forward pass takes.
  [[nodiscard]] Index row_cycles() const {
    Index cycles = machine::kRowOverhead;
    for (const auto& stage : stages_) cycles += stage->cycles() * terms_;
    return cycles;
  }

  [[nodiscard]] Workspace<T> make_workspace() const {
    Index widest = SparseScratch<T>::kPicked;
    for (const Node<T>& node : nodes_) {
      if (!node.is_sparse) widest = std::max(widest, node.width);
    }
    Workspace<T> workspace{{rows_ * terms_, widest, nodes_.back().has_gradient}, std::nullopt, {}};
    if (sparse_nodes_ > 0 && nodes_[sparse_nodes_].has_gradient) {
      const StageSpec& product = model_.stages[sparse_nodes_ - 1];
      workspace.sparse.emplace(rows_, product.width, product.tensors[0].transposed);
    }
    const bool rounds = std::ranges::any_of(model_.stages, &StageSpec::may_round);
    if (rounds || model_.quantized_bytes() > 0) workspace.integers = {rows_, widest, rounds};
    return workspace;
  }

  // Allocates enough for any batch of the source's rows, so that a pass allocates nothing.
  void reserve(const Source& source) {
    const Index entries = sparse_nodes_ > 1 ? source.most_entries(rows_) : -1;
    if (entries <= reserved_entries_) return;
    for (std::size_t index = 1; index < sparse_nodes_; ++index) {
      SparseBatch<T>& batch = nodes_[index].sparse;
      const Index capacity = entries + rows_ * batch.added;
      batch.columns = Buffer<std::int32_t>(capacity);
      batch.values = Buffer<T>(capacity);
      batch.gradients = Buffer<T>(nodes_[index].has_gradient ? capacity : 0);
    }
    reserved_entries_ = entries;
  }

  // Bounds the number of terms that a batch gives any tensor that updates sparsely.
  [[nodiscard]] Index most_terms(const Source& source) const {
    const Index added = sparse_nodes_ > 0 ? nodes_[sparse_nodes_ - 1].sparse.added : 0;
    return sparse_nodes_ > 0 ? source.most_entries(rows_) + rows_ * (added + 1)
                             : rows_ * terms_ * kLineItems<T>;
  }

  // Chooses a partition for each stage. Only with `may_halve` is any divided by its inputs.
  [[nodiscard]] Plan plan(Index rows, Index team, double row_penalty, bool may_halve = true) {
    Plan plan;
    rows *= terms_;
    for (const auto& stage : stages_) {
      std::optional<ProductShape> shape = stage->shape();
      plan.partitions.emplace_back();
      if (!shape) continue;
      shape->can_halve = shape->can_halve && may_halve;
      plan.partitions.back() = best_partition(*shape, rows, team, row_penalty);
      const Traffic traffic(*shape, rows, team, plan.partitions.back());
      plan.crossing_bytes +=
          static_cast<Index>(traffic.between_groups + traffic.within_group) * kBytes<T>;
    }
    for (Buffer<T>& half : input().halves) {
      if (plan[0].gathers_halves && half.data == nullptr) {
        half = Buffer<T>(rows_, input().width / 2 + kLineItems<T>);
      }
    }
    if (std::ranges::all_of(plan.partitions, &Partition::by_rows_alone)) plan.partitions.clear();
    return plan;
  }

  // Copies some rows of the batch to the input, and returns whether they were finite.
  bool gather_rows(const Source& source, Selection selection, Range rows) {
    if (!input().is_sparse) return gather<T>(source, selection, rows, input().value);
    point_at_rows(source, selection, rows);
    return true;
  }

  // Gathers the input and runs every stage. It ends with each thread holding its own `rows`, and
  // returns whether what it gathered was finite. With an empty plan, no thread waits for another.
  bool forward(const Source& source, Selection selection, Pass pass, Range rows, const Plan& plan,
               Worker& worker, Workspace<T>& workspace) {
    bool finite = true;
    if (plan[0].gathers_halves) {
      const Slice slice = slice_of(worker, {0, pass.rows}, plan[0]);
      const Source half = source.slice(slice.half_of<T>(input().width));
      finite = gather<T>(half, selection, slice.rows, input().halves[slice.half]);
    } else {
      finite = gather_rows(source, selection, rows);
    }
    pass.rows *= terms_;
    StageBarrier barrier{pass, of_stages(rows), worker};
    for (std::size_t i = 0; i < stages_.size(); ++i) {
      const bool has_all_rows = plan[i].gathers_halves && worker.size == 2;
      const bool reads_others = stages_[i]->reads_all_rows() && !has_all_rows;
      const Slice slice = barrier.next(plan[i], reads_others);
      stages_[i]->summarize_values(pass, worker);
      stages_[i]->forward(pass, slice, workspace);
      if (plan[i].halves == 2) stages_[i]->join_halves(barrier.next({}).rows);
    }
    barrier.next({});
    return finite;
  }

  void backward(Pass pass, Range rows, const Plan& plan, Worker& worker, Workspace<T>& workspace) {
    pass.rows *= terms_;
    StageBarrier barrier{pass, of_stages(rows), worker};
    for (std::size_t i = stages_.size(); i-- > 0;) {
      if (!stages_[i]->has_backward()) continue;
      const Slice slice = barrier.next(plan[i], stages_[i]->reads_all_rows());
      stages_[i]->summarize_gradient(pass, worker);
      stages_[i]->backward(pass, slice, workspace);
    }
  }

  // Bounds the norm of what these rows add to the gradient, after backward(). Each entry of the
  // gradient is a sum of products of a node's value, or 1, and a node's gradient, so the
  // Cauchy-Schwarz inequality applies. In a pipeline, it covers the stages that `thread` has run.
  [[nodiscard]] double gradient_bound(Range rows, const Plan& plan, Index thread) const {
    const auto of_entries = [](const T* items, Index count) {
      return sum_terms<double>(count, [=](Index i) { return double{items[i]} * items[i]; });
    };
    auto values = static_cast<double>(rows.size());
    double gradients = 0;
    const auto is_own = [&](std::size_t stage) {
      return std::ranges::any_of(plan.pipeline.parts, [&](const PipelinePart& part) {
        return std::cmp_equal(part.stage, stage) && part.owner == thread;
      });
    };
    for (std::size_t i = 0; i <= stages_.size(); ++i) {
      const Node<T>& node = i < stages_.size() ? stages_[i]->input() : nodes_.back();
      const bool is_repeated = i > 0 && &node == &stages_[i - 1]->input();
      if (is_repeated || (plan.is_pipeline() && !is_own(i) && !is_own(i - 1))) continue;
      for (Index row = rows.begin; node.is_sparse && row < rows.end; ++row) {
        const SparseRow<T>& entries = node.sparse.rows[row];
        values += of_entries(entries.values, entries.count);
        if (node.has_gradient)
          gradients += of_entries(node.sparse.gradients_of(row), entries.count);
      }
      if (node.is_sparse) continue;
      const Range own = i == 0 || i == stages_.size() ? rows : of_stages(rows);
      const auto of_dense = [own](Matrix<T> matrix) {
        return squared_norm(matrix.at(own.begin), own.size() * matrix.stride);
      };
      const bool is_halved = &node == &nodes_.front() && plan[0].gathers_halves;
      values +=
          is_halved ? of_dense(node.halves[0]) + of_dense(node.halves[1]) : of_dense(node.value);
      if (node.has_gradient) gradients += of_dense(node.gradient);
    }
    return std::sqrt(values * gradients);
  }

  // Propagates a change of the input forwards. The changes are held in the nodes' gradient buffers.
  void tangent(const Pass& pass, Range rows, Workspace<T>& workspace) {
    for (const auto& stage : stages_) stage->tangent(pass, rows, workspace);
  }

  // Gives each stage's gradient to the updater. The last stage comes first, since its operands are
  // the most likely to be in cache.
  void update(Index rows, const Updater<T>& updater, const Plan& plan, Rank rank,
              Workspace<T>& workspace) {
    for (std::size_t i = stages_.size(); i-- > 0;)
      stages_[i]->update(rows * terms_, updater, rank, plan[i], workspace);
  }

  // Writes the gradient of a few rows alone, after backward().
  void pack_gradient(Range rows, const PackedGradient<T>& to) const {
    for (const Stage<T>* stage : learners_) stage->pack_gradient(of_stages(rows), to);
  }

 private:
  [[nodiscard]] Range of_stages(Range rows) const {
    return {rows.begin * terms_, rows.end * terms_};
  }

  // Gives a thread its slice of each stage in turn. It waits for the team between two stages,
  // unless both are divided by rows alone and the second reads no other thread's rows.
  struct StageBarrier {
    Slice next(Partition partition, bool reads_others = false) {
      const bool alone = std::exchange(by_rows, partition.by_rows_alone()) && by_rows;
      if ((!alone && !partition.gathers_halves) || (reads_others && pass.is_shared)) worker.wait();
      return by_rows ? Slice{own_rows} : slice_of(worker, {0, pass.rows}, partition);
    }

    const Pass& pass;
    Range own_rows;
    Worker& worker;
    bool by_rows = true;
  };

  void add_stage(std::size_t index, SkipEnds<T> skip) {
    const StageSpec& spec = model_.stages[index];
    const StageKind& kind = kinds::named(spec.kind);
    Node<T>& in = nodes_[index];
    T* parameters = static_cast<T*>(model_.parameters);
    const auto add = [&](const StageKind& own, const StageSpec& of, Node<T>& out,
                         SkipEnds<T> ends) {
      stages_.push_back(own.make<T>({of, in, out, ends, parameters, rows_ * terms_,
                                     static_cast<Index>(index), model_.taylor}));
    };
    if (in.activation.slope != Slope::kOne && &kind != &kinds::kAffine) {
      static const StageSpec kNoSpec;
      add(kinds::kActivationSlope, kNoSpec, in, {});
    }
    add(kind, spec, nodes_[index + 1], skip);
    if (spec.learns()) learners_.push_back(stages_.back().get());
  }

  // Points the input node at the source's sparse rows. Their offsets depend on all earlier rows, so
  // they are found only if a stage before the first product needs them.
  void point_at_rows(const Source& source, Selection selection, Range rows) {
    Index place = 0;
    for (Index row = sparse_nodes_ > 1 ? 0 : rows.begin; row < rows.end; ++row) {
      const SparseRow<T> entries = SparseRow<T>::of(source, selection[row]);
      if (row >= rows.begin) {
        input().sparse.rows[row] = entries;
        input().sparse.places[row] = place;
      }
      place += entries.count;
    }
  }

  const ModelSpec& model_;
  Index rows_;
  Index terms_;
  std::size_t sparse_nodes_;
  Index reserved_entries_ = -1;
  std::deque<Node<T>> nodes_;
  std::vector<std::unique_ptr<Stage<T>>> stages_;
  std::vector<const Stage<T>*> learners_;
};

}  // namespace fusemlp
