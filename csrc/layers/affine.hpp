// out = activation(in W + b). Tensors: W, b. Settings: the activation's.
#pragma once

#include "kernels/dot.hpp"
#include "layers/affine_epilogues.hpp"
#include "layers/stage.hpp"

namespace fusemlp {

template <class T>
class Affine : public Stage<T> {
  using Stage<T>::spec_;
  using Stage<T>::in_;
  using Stage<T>::out_;
  using Kind = typename Gate<T>::Kind;

 public:
  explicit Affine(const Site<T>& site)
      : Stage<T>(site),
        weights_{site.tensor(0), site.spec.tensors[0].transposed},
        kind_(gate_of<T>(spec_.activation).kind),
        slope_(kind_ == Kind::kStored ? site.backward_rows() : 0, out_.width),
        // Only training shares single steps between threads often enough for halves to pay.
        halved_(out_.has_gradient && !weights_.transposed && in_.width >= 256),
        is_first_(site.index == 0 && !in_.has_gradient),
        halves_{Buffer<T>(halved_ ? site.rows : 0, out_.width),
                Buffer<T>(halved_ ? site.rows : 0, out_.width)},
        zeros_(1, halved_ ? out_.width : 0),
        bias_{site.tensor(1).data, 0},
        target_{halved_ ? halves_[0] : bias_, out_.value, slope_, out_.width,
                static_cast<T>(spec_.settings.at(0))},
        in_gate_{in_.gradient} {
    Activations::find(spec_.activation, [&]<class Activation>(Activation) {
      activate_ = kind_ == Kind::kStored && out_.has_gradient
                      ? run_on_block<T, Activate<T, Activation, true>>
                      : run_on_block<T, Activate<T, Activation, false>>;
    });
  }

  // Takes a gradient with respect to the output back to the linear part, in place.
  [[nodiscard]] Gate<T> gate() const {
    return {out_.gradient, kind_, kind_ == Kind::kStored ? slope_.data : out_.value.data,
            gate_of<T>(spec_.activation).slope_by_value};
  }

  // Runs the gate of the stage before as the epilogue of the backward product.
  void fuse(const Gate<T>& gate) { in_gate_ = gate; }

  // (rows x fan_in) (fan_in x units). A halved stage sums each half of its inputs apart and then
  // adds the two, whether one thread does so or several.
  void forward(const Step& /*step*/, const Share& share, Workspace<T>& workspace) override {
    const Range units = share.part_of<T>({0, out_.width});
    Range inputs{0, in_.width};
    if (halved_) {
      const Index half = share.half;
      inputs = Share{{}, {.halves = 2}, half}.half_of<T>(in_.width);
      const Matrix<T> addend = half == 0 ? bias_ : Matrix<T>{zeros_.data, 0};
      sum(share, inputs, units, Rectify<T>{addend, halves_[half], kNoFloor}, workspace);
      if (share.cut.halves == 2) return;
      inputs = {inputs.end, in_.width};
    }
    const Deferred<T> activate{
        activate_,
        &target_,
        {.written = {out_.value.data,
                     kind_ == Kind::kStored && out_.has_gradient ? slope_.data : nullptr},
         .stride = out_.value.stride}};
    if (weights_.transposed && in_.sparse.empty()) {
      multiply_by_dots<T>(in_.value, weights_.stored, share.rows, units, in_.width, activate);
    } else if (kind_ > Kind::kRelu) {
      sum(share, inputs, units, activate, workspace);
    } else {
      const T floor = kind_ == Kind::kRelu ? 0 : kNoFloor;
      sum(share, inputs, units, Rectify<T>{target_.addend, out_.value, floor}, workspace);
    }
  }

  void join_halves(Range rows) override {
    activate_(&target_, {halves_[1].from(rows.begin, 0), rows, {0, out_.width}});
  }

  // (rows x units) (units x fan_in)
  void backward(const Step& step, const Share& share, Workspace<T>& workspace) override {
    const Range inputs = share.part_of<T>(share.half_of<T>(in_.width));
    if (!weights_.transposed && dots_pay(step.rows)) {
      multiply_by_dots<T>(out_.gradient, weights_.stored, share.rows, inputs, out_.width,
                          {run_on_block<T, Gate<T>>, &in_gate_});
    } else {
      const Operand<T> transposed{weights_.stored, !weights_.transposed};
      multiply(Product<T>{{out_.gradient}, transposed, share.rows, inputs, out_.width}, in_gate_,
               workspace.dense);
    }
  }

  [[nodiscard]] bool has_backward() const override { return in_.has_gradient; }

  // (fan_in x rows) (rows x units), or its transpose
  void update(Range rows, const Updater<T>& updater, Member member, Cut cut,
              Workspace<T>& workspace) override {
    this->update_vector(1, out_.gradient, rows, updater, member);
    const Tensor& tensor = spec_.tensors[0];
    const UpdateTarget<T> target = updater.target(tensor);
    if (workspace.sparse && !in_.sparse.empty()) {
      const Range inputs = Range{0, in_.width}.part(member.rank, member.size, kLineItems<T>);
      multiply_sparse_transposed<T>(
          std::span(in_.sparse).subspan(rows.begin, rows.size()), out_.gradient.from(rows.begin, 0),
          out_.width, inputs, weights_.transposed, updater.deferred(target), *workspace.sparse);
      return;
    }
    // A thread updates the weights that it reads in the forward pass. If it reads them all, it cuts
    // the longer side, so that it needs less of what other threads wrote.
    if (cut.by_rows_alone() && member.size > 1 && tensor.columns > 2 * tensor.rows) {
      cut.parts = most_parts(tensor.columns, member.size);
    }
    const Share share = share_of(member, share_of(member, {}, cut).half_of<T>(tensor.rows), cut);
    const Matrix<T> left = weights_.transposed ? out_.gradient : input(share, workspace);
    const Matrix<T> right = weights_.transposed ? in_.value : out_.gradient;
    const Product<T> product{{left.from(rows.begin, 0), true},
                             {right.from(rows.begin, 0)},
                             share.rows,
                             share.part_of<T>({0, tensor.columns}),
                             rows.size()};
    if (updater.fits_in_registers()) {
      multiply(product, typename Updater<T>::InRegisters(target), workspace.dense);
    } else {
      multiply(product, updater.deferred(target), workspace.dense);
    }
  }

  // What one core wrote is slow for another to read, so the cut that moves the least wins. These
  // are the items that each of two threads reads from the other in a step.
  [[nodiscard]] Cut best_cut(Index rows, Index team, double eagerness) const override {
    if (weights_.transposed || !in_.sparse.empty()) return {};
    const Index barrier = 1024;  // as many could cross in a barrier's time
    const Index weights = in_.width * out_.width;
    const Index in = rows * in_.width;
    const Index out = rows * out_.width;
    const bool is_hidden = in_.has_gradient;
    const Index by_rows = weights / 2 + in / 4 + out / 2;
    const Index by_units =
        in / 2 + out / 2 + 2 * barrier + (is_hidden ? (weights + in + out) / 4 + barrier : 0);
    const Index by_halves = out + barrier + (is_hidden ? in / 2 + 2 * barrier : 0);
    const bool halve = halved_ && team % 2 == 0 && by_halves < by_units;
    if (eagerness * static_cast<double>(by_rows) <=
        static_cast<double>(halve ? by_halves : by_units))
      return {};
    const Index halves = halve ? 2 : 1;
    return {halves, most_parts(out_.width, team / halves), halve && team == 2 && is_first_};
  }

  [[nodiscard]] Index cycles() const override {
    const Tensor& tensor = spec_.tensors[0];
    const Index activation = (kind_ > Kind::kRelu ? 20 : 2) * vectors_for<T>(out_.width);
    return tensor.rows * vectors_for<T>(tensor.columns) / 2 + activation;
  }

 private:
  static constexpr T kNoFloor = -std::numeric_limits<T>::infinity();

  [[nodiscard]] Matrix<T> input(const Share& share, const Workspace<T>& workspace) const {
    if (!share.cut.own_input) return in_.value;
    return workspace.own_half->from(0, -share.half_of<T>(in_.width).begin);
  }

  // The forward product over some of the inputs.
  template <class Epilogue>
  void sum(const Share& share, Range inputs, Range units, const Epilogue& epilogue,
           Workspace<T>& workspace) const {
    const Range rows = share.rows;
    if (in_.sparse.empty()) {
      const Operand<T> left{input(share, workspace).from(0, inputs.begin)};
      const Operand<T> right{weights_.stored.from(inputs.begin, 0)};
      multiply(Product<T>{left, right, rows, units, inputs.size()}, epilogue, workspace.dense);
    } else if constexpr (std::is_same_v<Epilogue, Deferred<T>>) {
      multiply_sparse<T>(in_.sparse, weights_, rows, inputs, units, epilogue);
    } else {
      sum(share, inputs, units, Deferred<T>{run_on_block<T, Epilogue>, &epilogue}, workspace);
    }
  }

  // The largest divisor of the team that leaves each thread two cache lines of a row.
  static Index most_parts(Index width, Index team) {
    Index parts = std::clamp<Index>(ceil_div(width, kLineItems<T>) / 2, 1, team);
    while (team % parts != 0) --parts;
    return parts;
  }

  // For each input, in multiply-adds: a dot product ends in a sum across lanes that is worth about
  // 8, and the transposition is worth about 6 for each vector.
  [[nodiscard]] bool dots_pay(Index rows) const {
    const Index vectors = vectors_for<T>(out_.width);
    return rows * (vectors + 8) < (rows + 6) * vectors + 4;
  }

  Operand<T> weights_;
  Kind kind_;
  Buffer<T> slope_;
  bool halved_;
  bool is_first_;
  std::array<Buffer<T>, 2> halves_;  // the first has the bias in it
  Buffer<T> zeros_;
  Matrix<T> bias_;
  ForwardTarget<T> target_;
  BlockFunction<T> activate_ = nullptr;
  Gate<T> in_gate_;
};

// Stands after an Affine whose gate no later Affine can fuse. Its input and output are one node.
template <class T>
class GateStage : public Stage<T> {
 public:
  GateStage(const Site<T>& site, const Gate<T>& gate) : Stage<T>(site), gate_(gate) {}

  void forward(const Step& /*step*/, const Share& /*share*/, Workspace<T>& /*workspace*/) override {
  }

  void backward(const Step& /*step*/, const Share& share, Workspace<T>& /*workspace*/) override {
    run_on_block<T, Gate<T>>(
        &gate_, {gate_.gradient.from(share.rows.begin, 0), share.rows, {0, this->out_.width}});
  }

 private:
  Gate<T> gate_;
};

}  // namespace fusemlp
