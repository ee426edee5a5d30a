// Chooses between floats and 16-bit integers for each of a dense layer's three products.
#pragma once

#include "layers/stage.hpp"

namespace fusemlp {

// The choices change the bits of a step. So they depend on samples of the whole batch, which every
// thread takes for itself, and not on a thread's own rows. A float64 layer never rounds.
template <class T>
class RoundingChoice {
 public:
  // With `halves` of 2, the forward product is made of two, each over half of the inputs.
  RoundingChoice(bool is_allowed, Index rows, Index inputs, Index units, Index halves)
      : inputs_(inputs),
        units_(units),
        halves_(halves),
        is_possible_(std::is_same_v<T, float> && is_allowed &&
                     (rounding_pays({rows, units, inputs / halves}, 1) ||
                      rounding_pays({rows, inputs, units, true}, 1) ||
                      rounding_pays({inputs, units, rows}, 1))) {}

  // Says whether some product would be faster in 16 bits for a full batch without zeros.
  [[nodiscard]] bool is_possible() const { return is_possible_; }

  // This is for the product over some `inputs`, which are all or a half of them.
  bool forward(Matrix<T> batch, Index rows, Matrix<T> weights, Range inputs) {
    if constexpr (std::is_same_v<T, float>) {
      if (!is_possible_) return false;
      const float density = density_of(batch, rows, inputs);
      const bool pays = rounding_pays({rows, units_, inputs.size()}, density);
      const bool rounds = (pays || rounding_pays({inputs_, units_, rows}, density)) &&
                          rounding_is_precise(batch.from(0, inputs.begin), rows,
                                              weights.from(inputs.begin, 0), inputs.size());
      input_densities_[inputs.begin > 0 ? 1 : 0].store(rounds ? density : kNever,
                                                       std::memory_order_relaxed);
      return pays && rounds;
    }
    return false;
  }

  [[nodiscard]] bool backward(Matrix<T> gradient, Index rows) const {
    if constexpr (std::is_same_v<T, float>) {
      return is_possible_ &&
             rounding_pays({rows, inputs_, units_, true}, density_of(gradient, rows, {0, units_}));
    }
    return false;
  }

  // This is for the weights' gradient, whose left operand is that of the last forward pass.
  [[nodiscard]] bool update(Index rows) const {
    if (!is_possible_) return false;
    const float density = (input_densities_[0] + input_densities_[halves_ - 1]) / 2;
    return density >= 0 && rounding_pays({inputs_, units_, rows}, density);
  }

  // Computes a product in floats or, if it `rounds`, in 16-bit integers.
  static void multiply(const Product<T>& product, bool rounds, const Epilogue<T>& epilogue,
                       Workspace<T>& workspace) {
    if constexpr (std::is_same_v<T, float>) {
      if (rounds)
        return multiply_in_16_bits(product, epilogue, workspace.dense, workspace.integers);
    }
    fusemlp::multiply<T>(product, epilogue, workspace.dense);
  }

 private:
  static constexpr float kNever = -2;

  Index inputs_;
  Index units_;
  Index halves_;
  bool is_possible_;
  // The last forward pass found these shares of nonzeros in the halves of the inputs. A half that
  // should not be rounded has kNever.
  std::array<std::atomic<float>, 2> input_densities_{};
};

}  // namespace fusemlp
