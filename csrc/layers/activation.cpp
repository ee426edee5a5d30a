// Stages for activations that cannot be fused into a product.
#include "kernels/vector.hpp"
#include "layers/kinds.hpp"

namespace fusemlp {
namespace {

// Computes out = activation(in). Its one setting is the activation's parameter.
template <class T>
class Activation : public Stage<T> {
  using Stage<T>::spec_;
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit Activation(const StageContext<T>& context)
      : Stage<T>(context),
        zeros_(in_.width),
        activation_(spec_.activation, static_cast<T>(spec_.settings.at(0)), {zeros_.data, 0},
                    out_.value, in_.width, context.backward_rows()) {}

  void forward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    activation_.forward()({in_.value.from(slice.rows.begin, 0), slice.rows, {0, in_.width}});
  }

  void backward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    const BackwardTarget<T> slope = activation_.backward(in_.gradient);
    slope.epilogue()({out_.gradient.from(slice.rows.begin, 0), slice.rows, {0, in_.width}});
  }

  void tangent(const Pass& /*pass*/, Range rows, Workspace<T>& /*workspace*/) override {
    const BackwardTarget<T> slope = activation_.backward(out_.gradient);
    slope.epilogue()({in_.gradient.from(rows.begin, 0), rows, {0, in_.width}});
  }

  [[nodiscard]] Index cycles() const override {
    return std::max(activation_.cycles(), machine::kPlainVector) * vectors_for<T>(in_.width);
  }

 private:
  Buffer<T> zeros_;
  ActivationEpilogues<T> activation_;
};

// Multiplies the gradient by the slope of an affine stage's activation, where no affine stage
// follows to fuse that. Its input and output are one node.
template <class T>
class ActivationSlope : public Stage<T> {
  using Stage<T>::in_;

 public:
  using Stage<T>::Stage;

  void forward(const Pass& /*pass*/, const Slice& /*slice*/, Workspace<T>& /*workspace*/) override {
  }

  void backward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    in_.activation.epilogue()({in_.gradient.from(slice.rows.begin, 0), slice.rows, {0, in_.width}});
  }

  // The affine stage has applied the slope.
  void tangent(const Pass& /*pass*/, Range /*rows*/, Workspace<T>& /*workspace*/) override {}
};

}  // namespace

constinit const StageKind kinds::kActivation = StageKind::of<Activation>("activation");
constinit const StageKind kinds::kActivationSlope = StageKind::of<ActivationSlope>("");

}  // namespace fusemlp
