// The gradient by the parameters of each row alone, which is a row of a Gauss-Newton Jacobian.
#pragma once

#include "engine/model.hpp"
#include "layers/head.hpp"

namespace fusemlp {

// Runs rows through a model without changing it. One thread may call it at a time.
class RowGradients {
 public:
  // The model's outputs are replaced by the `derivatives`, of which there must be at least one.
  // `frozen` has the numbers of the tensors to leave out, in ascending order.
  static std::unique_ptr<RowGradients> make(Model& model, const DerivativeSpec& derivatives,
                                            const std::vector<Index>& frozen);
  virtual ~RowGradients() = default;

  // Takes a gradient by the outputs for each row of the inputs back to the parameters. Row i of the
  // result is the sum over the `points` rows from i * points on, laid out as PackedGradient says.
  // Returns whether the inputs were finite.
  virtual bool run(const Source& inputs, const Source& output_gradients, Index points,
                   Matrix<void> result) = 0;

  Model& model;
  Index outputs = 0;
  // This counts the parameters that are not frozen.
  Index parameters = 0;

 protected:
  explicit RowGradients(Model& model) : model(model) {}
};

}  // namespace fusemlp
