// A chain of stages with the buffers for one batch, and the order in which a team runs them.
#pragma once

#include <deque>
#include <memory>

#include "engine/source.hpp"
#include "engine/team.hpp"
#include "layers/affine.hpp"
#include "layers/dropout.hpp"
#include "layers/embeddings.hpp"
#include "layers/head.hpp"
#include "layers/layer_norm.hpp"
#include "layers/residual.hpp"
#include "layers/units.hpp"

namespace fusemlp {

// What Python says of a model. It owns the parameters.
template <class T>
struct Model {
  Index inputs = 0;
  std::vector<StageSpec> stages;
  T* parameters = nullptr;
  Index size = 0;

  [[nodiscard]] Index outputs() const { return stages.back().width; }
};

// Which gradients a network has room for.
enum class Backward : std::uint8_t { kNone, kParameters, kInputs };

template <class T>
class Network {
 public:
  using Plan = std::vector<Cut>;  // of each stage, for a team of one size

  Network(const Model<T>& model, Index rows, Backward backward, bool sparse_input) : rows_(rows) {
    // Sparse rows reach the first affine stage as they are, through at most one dropout.
    const std::size_t first = model.stages[0].kind == "dropout" ? 1 : 0;
    const bool sparse =
        sparse_input && backward != Backward::kInputs && model.stages[first].kind == "affine";
    add_node(model.inputs, backward == Backward::kInputs, sparse);
    if (sparse && backward != Backward::kNone) sparse_stage_ = &model.stages[first];
    std::vector<Fork<T>*> forks;
    std::optional<Gate<T>> gate;  // of the stage before, while no stage has taken it on
    for (std::size_t index = 0; index < model.stages.size(); ++index) {
      const StageSpec& spec = model.stages[index];
      Node<T>& in = nodes_.back();
      const bool learns = backward != Backward::kNone && !spec.tensors.empty();
      Node<T>& out = add_node(spec.width, in.has_gradient || learns, sparse && index < first);
      const Site<T> site{spec, in, out, model.parameters, rows, static_cast<Index>(index)};
      if (spec.kind == "affine") {
        auto& affine = add<Affine<T>>(site);
        if (gate) affine.fuse(*gate);
        gate = affine.gate();
        if (!out.has_gradient || gate->kind == Gate<T>::Kind::kOpen) gate.reset();
        continue;
      }
      if (gate) add<GateStage<T>>({spec, in, in, nullptr, rows, 0}, *gate);
      gate.reset();
      add_other(site, forks);
    }
  }

  Node<T>& node(Index index) { return nodes_[index]; }
  Node<T>& input() { return nodes_.front(); }
  Node<T>& output() { return nodes_.back(); }

  // Roughly the cycles that one row's forward pass takes.
  [[nodiscard]] Index row_cycles() const {
    Index cycles = 20;
    for (const auto& stage : stages_) cycles += stage->cycles();
    return cycles;
  }

  [[nodiscard]] std::unique_ptr<Workspace<T>> make_workspace() const {
    Index longest = rows_;
    for (const Node<T>& node : nodes_) {
      if (node.sparse.empty()) longest = std::max(longest, node.width);
    }
    auto workspace =
        std::make_unique<Workspace<T>>(nodes_.back().has_gradient ? longest : rows_, longest);
    if (sparse_stage_ != nullptr) {
      workspace->sparse.emplace(rows_, sparse_stage_->width, sparse_stage_->tensors[0].transposed);
    }
    return workspace;
  }

  [[nodiscard]] Plan plan(Index rows, Index team, double eagerness) const {
    Plan plan;
    for (const auto& stage : stages_) plan.push_back(stage->best_cut(rows, team, eagerness));
    return plan;
  }

  // Makes the room that a plan needs.
  void equip(Workspace<T>& workspace, const Plan& plan) const {
    if (plan.front().own_input && !workspace.own_half) {
      const Index width = nodes_.front().width / 2 + kLineItems<T>;
      workspace.own_half = std::make_unique<Buffer<T>>(rows_, width);
    }
  }

  // Gathers the input and runs every stage. It ends with each worker holding its own `rows`, and
  // returns whether what it gathered was finite. Without a plan, no worker waits for another.
  bool forward(const Source& source, Selection selection, const Step& step, Range rows,
               const Plan* plan, Worker& worker, Workspace<T>& workspace) {
    bool finite = true;
    if (plan != nullptr && plan->front().own_input) {
      const Range half = share_of(worker, {}, plan->front()).template half_of<T>(input().width);
      finite = gather<T>(source.slice(half), selection, {0, step.rows}, *workspace.own_half);
    } else if (input().sparse.empty()) {
      finite = gather<T>(source, selection, rows, input().value);
    } else {
      for (Index row = rows.begin; row < rows.end; ++row) {
        input().sparse[row] = sparse_row<T>(source, selection[row]);
      }
    }
    Handover handover(step, rows, worker);
    for (std::size_t i = 0; i < stages_.size(); ++i) {
      const Cut cut = plan != nullptr ? (*plan)[i] : Cut{};
      stages_[i]->forward(step, handover.next(cut), workspace);
      if (cut.halves == 2) stages_[i]->join_halves(handover.next({}).rows);
    }
    handover.next({});
    return finite;
  }

  void backward(const Step& step, Range rows, const Plan* plan, Worker& worker,
                Workspace<T>& workspace) {
    Handover handover(step, rows, worker);
    for (std::size_t i = stages_.size(); i-- > 0;) {
      if (!stages_[i]->has_backward()) continue;
      stages_[i]->backward(step, handover.next(plan != nullptr ? (*plan)[i] : Cut{}), workspace);
    }
  }

  // The last stage comes first: its operands are the most likely to be in cache.
  void update(Range rows, const Updater<T>& updater, const Plan* plan, Member member,
              Workspace<T>& workspace) {
    for (std::size_t i = stages_.size(); i-- > 0;) {
      stages_[i]->update(rows, updater, member, plan != nullptr ? (*plan)[i] : Cut{}, workspace);
    }
  }

 private:
  // Waits between two passes unless both are cut by rows alone.
  class Handover {
   public:
    Handover(const Step& step, Range rows, Worker& worker)
        : all_rows_(step.rows), rows_(rows), worker_(worker) {}

    Share next(Cut cut) {
      const bool alone = std::exchange(by_rows_, cut.by_rows_alone()) && cut.by_rows_alone();
      if (!alone && !cut.own_input) worker_.wait();
      return by_rows_ ? Share{rows_} : share_of(worker_, {0, all_rows_}, cut);
    }

   private:
    Index all_rows_;
    Range rows_;
    Worker& worker_;
    bool by_rows_ = true;
  };

  Node<T>& add_node(Index width, bool has_gradient, bool sparse) {
    Node<T>& node = nodes_.emplace_back(sparse ? 0 : rows_, width, has_gradient);
    if (sparse) node.sparse.resize(rows_);
    return node;
  }

  template <class Kind, class... Extra>
  Kind& add(const Site<T>& site, Extra&... extra) {
    return static_cast<Kind&>(*stages_.emplace_back(std::make_unique<Kind>(site, extra...)));
  }

  void add_other(const Site<T>& site, std::vector<Fork<T>*>& forks) {
    const std::string& kind = site.spec.kind;
    if (kind == "dropout") {
      add<Dropout<T>>(site);
    } else if (kind == "prelu") {
      add<Prelu<T>>(site);
    } else if (kind == "maxout") {
      add<Maxout<T>>(site);
    } else if (kind == "softmax") {
      add<Softmax<T>>(site);
    } else if (kind == "layer_norm") {
      add<LayerNorm<T>>(site);
    } else if (kind == "scale") {
      add<Scale<T>>(site);
    } else if (kind == "category_embedding") {
      add<CategoryEmbedding<T>>(site);
    } else if (kind == "number_embedding") {
      add<NumberEmbedding<T>>(site);
    } else if (kind == "fork") {
      forks.push_back(&add<Fork<T>>(site));
    } else if (kind == "join" && !forks.empty()) {
      add<Join<T>>(site, *forks.back());
      forks.pop_back();
    } else {
      throw std::invalid_argument("The engine has no stage called '" + kind + "'.");
    }
  }

  Index rows_;
  std::deque<Node<T>> nodes_;
  std::vector<std::unique_ptr<Stage<T>>> stages_;
  const StageSpec* sparse_stage_ = nullptr;
};

}  // namespace fusemlp
