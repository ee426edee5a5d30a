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
        kind_(spec_.activation == Identity::name ? Kind::kOpen
              : spec_.activation == Relu::name   ? Kind::kRelu
                                                 : Kind::kSlope),
        slope_(kind_ == Kind::kSlope ? site.backward_rows() : 0, out_.width),
        target_{site.tensor(1).data, out_.value, slope_, out_.width,
                static_cast<T>(spec_.settings.at(0))},
        in_gate_{in_.gradient} {
    Activations::find(spec_.activation, [&]<class Activation>(Activation) {
      activate_ = kind_ == Kind::kSlope && out_.has_gradient
                      ? run_on_block<T, Activate<T, Activation, true>>
                      : run_on_block<T, Activate<T, Activation, false>>;
    });
  }

  // Takes a gradient with respect to the output back to the linear part, in place.
  [[nodiscard]] Gate<T> gate() const {
    return {out_.gradient, kind_, kind_ == Kind::kRelu ? out_.value.data : slope_.data};
  }

  // Runs the gate of the stage before as the epilogue of the backward product.
  void fuse(const Gate<T>& gate) { in_gate_ = gate; }

  // (rows x fan_in) (fan_in x units)
  void forward(const Step& /*step*/, const Share& share, Workspace<T>& workspace) override {
    const Range units = columns(out_.width, share);
    const Deferred<T> activate{activate_, &target_};
    const Product<T> product{{in_.value}, weights_, share.rows, units, in_.width};
    if (!in_.sparse.empty()) {
      multiply_sparse<T>(in_.sparse, weights_, share.rows, units, activate);
    } else if (weights_.transposed) {
      multiply_by_dots<T>(in_.value, weights_.stored, share.rows, units, in_.width, activate);
    } else if (kind_ == Kind::kSlope) {
      multiply(product, activate, workspace.dense);
    } else {
      const T floor = kind_ == Kind::kRelu ? 0 : -std::numeric_limits<T>::infinity();
      multiply(product, Rectify<T>{target_.bias, out_.value, floor}, workspace.dense);
    }
  }

  // (rows x units) (units x fan_in)
  void backward(const Step& step, const Share& share, Workspace<T>& workspace) override {
    if (!in_.has_gradient) return;
    const Range inputs = columns(in_.width, share);
    if (!weights_.transposed && dots_pay(step.rows)) {
      multiply_by_dots<T>(out_.gradient, weights_.stored, share.rows, inputs, out_.width,
                          {run_on_block<T, Gate<T>>, &in_gate_});
    } else {
      const Operand<T> transposed{weights_.stored, !weights_.transposed};
      multiply(Product<T>{{out_.gradient}, transposed, share.rows, inputs, out_.width}, in_gate_,
               workspace.dense);
    }
  }

  // (fan_in x rows) (rows x units), or its transpose
  void update(const Step& step, const Updater<T>& updater, Member member, Index parts,
              Workspace<T>& workspace) override {
    this->update_vector(1, out_.gradient, step, updater, member);
    const Tensor& tensor = spec_.tensors[0];
    const UpdateTarget<T> target = updater.target(tensor);
    if (workspace.sparse && !in_.sparse.empty()) {
      const Range inputs = Range{0, in_.width}.part(member.rank, member.size, kLineItems<T>);
      multiply_sparse_transposed<T>(std::span(in_.sparse).first(step.rows), out_.gradient,
                                    out_.width, inputs, weights_.transposed,
                                    updater.deferred(target), *workspace.sparse);
      return;
    }
    // A thread updates the columns that it reads in the forward pass. Failing that, it cuts the
    // longer side, so that it reads less of what other threads wrote.
    if (parts == 1 && tensor.columns > KNOB(LONGER, 2) * tensor.rows) parts = most_parts(tensor.columns, member.size);
    const Share share = share_of(member, tensor.rows, parts);
    const Matrix<T> left = weights_.transposed ? out_.gradient : in_.value;
    const Matrix<T> right = weights_.transposed ? in_.value : out_.gradient;
    const Product<T> product{
        {left, true}, {right}, share.rows, columns(tensor.columns, share), step.rows};
    if (updater.fits_in_registers()) {
      multiply(product, typename Updater<T>::InRegisters(target), workspace.dense);
    } else {
      multiply(product, updater.deferred(target), workspace.dense);
    }
  }

  // Cut by rows, each thread reads all the weights that the others have just updated. Cut by
  // columns, it reads their activations, after a barrier. The smaller traffic wins.
  [[nodiscard]] Index column_parts(bool backward, Index rows, Index team,
                                   double eagerness) const override {
    if (weights_.transposed || !in_.sparse.empty() || (backward && !in_.has_gradient)) return 1;
    constexpr Index kBarrierItems = 4096;  // as many could cross between cores in a barrier's time
    const Index by_rows = in_.width * out_.width;
    const Index by_columns = rows * (in_.width + out_.width) + kBarrierItems;
    if (eagerness * static_cast<double>(by_rows) <= static_cast<double>(by_columns)) return 1;
    return most_parts(backward ? in_.width : out_.width, team);
  }

  [[nodiscard]] Index cycles() const override {
    const Tensor& tensor = spec_.tensors[0];
    const Index activation = (kind_ == Kind::kSlope ? 20 : 2) * vectors_for<T>(out_.width);
    return tensor.rows * vectors_for<T>(tensor.columns) / 2 + activation;
  }

 private:
  static Range columns(Index width, const Share& share) {
    return Range{0, width}.part(share.part, share.parts, kLineItems<T>);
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
    return rows * (vectors + 8) < (rows + KNOB(DOTS, 6)) * vectors + 4;
  }

  Operand<T> weights_;
  Kind kind_;
  Buffer<T> slope_;
  ForwardTarget<T> target_;
  BlockFunction<T> activate_ = nullptr;
  Gate<T> in_gate_;
};

// Stands after an Affine whose gate no later Affine can fuse. Its input and output are one node.
template <class T>
class GateStage : public Stage<T> {
 public:
  GateStage(const Site<T>& site, const Gate<T>& gate) : Stage<T>(site), gate_(gate) {}

  void forward(const Step& /*step*/, const Share& /*share*/, Workspace<T>& /*workspace*/) override {}

  void backward(const Step& /*step*/, const Share& share, Workspace<T>& /*workspace*/) override {
    run_on_block<T, Gate<T>>(
        &gate_, {gate_.gradient.from(share.rows.begin, 0), share.rows, {0, this->out_.width}});
  }

 private:
  Gate<T> gate_;
};

}  // namespace fusemlp
