// A dense layer whose weights were rounded for serving. Its only tensor, if it has one, is the
// bias, and its one setting is the activation's parameter. It has a forward pass alone.
#include "layers/kinds.hpp"

namespace fusemlp {
namespace {

template <class T>
class QuantizedAffine : public Stage<T> {
  using Stage<T>::spec_;
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit QuantizedAffine(const StageContext<T>& context)
      : Stage<T>(context),
        zeros_(out_.width),
        activation_(spec_.activation, static_cast<T>(spec_.settings.at(0)),
                    {spec_.tensors.empty() ? zeros_.data : context.tensor(0).data, 0}, out_.value,
                    out_.width, 0) {
    if (!std::is_same_v<T, float> || out_.has_gradient || !spec_.quantized)
      throw std::invalid_argument("A quantized layer only predicts, in float32.");
  }

  void forward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& workspace) override {
    if constexpr (std::is_same_v<T, float>) {
      if (in_.is_sparse)
        return spec_.quantized->multiply(in_.sparse.rows, slice.rows, activation_.forward());
      spec_.quantized->multiply(in_.value, slice.rows, slice.part_of<T>({0, out_.width}),
                                activation_.forward(), workspace.dense, workspace.integers);
    }
  }

  // The constructor refuses a network that would call these.
  void backward(const Pass& /*pass*/, const Slice& /*slice*/,
                Workspace<T>& /*workspace*/) override {}
  void tangent(const Pass& /*pass*/, Range /*rows*/, Workspace<T>& /*workspace*/) override {}

  [[nodiscard]] std::optional<ProductShape> shape() const override {
    if (in_.is_sparse) return std::nullopt;
    return ProductShape{
        spec_.quantized->depth_in_words(), out_.width, kLineItems<T>, false, false, false};
  }

  [[nodiscard]] Index cycles() const override {
    return (spec_.quantized->depth_in_words() / machine::kMultiplyAddsPerCycle +
            activation_.cycles()) *
               vectors_for<T>(out_.width) +
           machine::kPlainVector * vectors_for<T>(in_.width);
  }

 private:
  Buffer<T> zeros_;
  ActivationEpilogues<T> activation_;
};

}  // namespace

constinit const StageKind kinds::kQuantizedAffine =
    StageKind::of<QuantizedAffine>("quantized_affine", StageKind::Sparse::kMultiplies);

}  // namespace fusemlp
