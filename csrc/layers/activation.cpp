// Activations that no product can take as its epilogue.
#include "kernels/vector.hpp"
#include "layers/kinds.hpp"

namespace fusemlp {
namespace {

// out = activation(in). Settings: the activation's.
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
                    out_.value, in_.width, context.backward_rows()),
        backward_(activation_.backward(in_.gradient)) {}

  void forward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    activation_.forward()({in_.value.from(slice.rows.begin, 0), slice.rows, {0, in_.width}});
  }

  void backward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    backward_.epilogue()({out_.gradient.from(slice.rows.begin, 0), slice.rows, {0, in_.width}});
  }

  void tangent(const Pass& /*pass*/, Range rows, Workspace<T>& /*workspace*/) override {
    const BackwardTarget<T> slope = activation_.backward(out_.gradient);
    slope.epilogue()({in_.gradient.from(rows.begin, 0), rows, {0, in_.width}});
  }

  [[nodiscard]] Index cycles() const override {
    return (activation_.is_cheap() ? machine::kPlainVector : machine::kSmoothVector) *
           vectors_for<T>(in_.width);
  }

 private:
  Buffer<T> zeros_;
  ActivationEpilogues<T> activation_;
  BackwardTarget<T> backward_;
};

// The backward half of an affine stage's activation, where no affine stage follows to fuse it. Its
// input and output are one node.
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

  [[nodiscard]] Index cycles() const override {
    return machine::kPlainVector * vectors_for<T>(in_.width);
  }
};

}  // namespace

constinit const StageKind kinds::kActivation = StageKind::of<Activation>("activation");
constinit const StageKind kinds::kActivationSlope = StageKind::of<ActivationSlope>("");

}  // namespace fusemlp
