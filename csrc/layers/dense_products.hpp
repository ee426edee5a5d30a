// Runs each of a dense layer's three products in floats or in 16-bit integers.
#pragma once

#include "layers/stage.hpp"

namespace fusemlp {

// The choices change the bits of a step. So they depend on the first rows of the batch, which every
// thread reads for itself, and not on a thread's own rows. A float64 layer never rounds. Each
// method takes a thread's part of a product, and the `rows` of the whole batch.
template <class T>
class DenseProducts {
 public:
  // With `halves` of 2, the forward product is made of two, each over half of the inputs.
  DenseProducts(bool may_round, Index rows, Index inputs, Index units, Index halves)
      : inputs_(inputs),
        units_(units),
        halves_(halves),
        may_round_(kIsFloat && may_round &&
                   (rounding_pays({rows, units, inputs / halves}, 1) ||
                    rounding_pays({rows, inputs, units, true}, 1))),
        row_steps_(may_round_ ? halves : 0, rows) {}

  // Says whether some product would be faster in 16 bits for a full batch without zeros.
  [[nodiscard]] bool may_round() const { return may_round_; }

  void forward(const Product<T>& part, Index rows, Index half, const Epilogue<T>& epilogue,
               Workspace<T>& workspace) {
    if constexpr (kIsFloat) {
      if (may_round_) {
        const float density = density_of(part.a.stored, rows, part.depth);
        const bool rounds = rounding_pays({rows, units_, part.depth}, density) &&
                            rounding_is_precise(part.a.stored, rows, part.b.stored, part.depth);
        input_densities_[half].store(rounds ? density : kNotRounded, std::memory_order_relaxed);
        float* steps = part.columns.begin == 0 ? row_steps_.at(half) : nullptr;
        if (rounds)
          return multiply_in_16_bits(part, epilogue, workspace.dense, workspace.integers, steps);
      }
    }
    multiply<T>(part, epilogue, workspace.dense);
  }

  void backward(const Product<T>& part, Index rows, const Epilogue<T>& epilogue,
                Workspace<T>& workspace) const {
    if constexpr (kIsFloat) {
      if (may_round_ &&
          rounding_pays({rows, inputs_, units_, true}, density_of(part.a.stored, rows, units_)))
        return multiply_in_16_bits(part, epilogue, workspace.dense, workspace.integers);
    }
    multiply<T>(part, epilogue, workspace.dense);
  }

  // The weights' gradient is rounded only if the last forward pass was, and found rows of like
  // sizes.
  void update(const Product<T>& part, Index rows, const Epilogue<T>& epilogue,
              Workspace<T>& workspace) const {
    if constexpr (kIsFloat) {
      const float density = (input_densities_[0] + input_densities_[halves_ - 1]) / 2;
      if (may_round_ && density >= 0 && rounding_pays({inputs_, units_, rows}, density) &&
          rows_are_alike({row_steps_.at(0), row_steps_.at(0, rows)}) &&
          rows_are_alike({row_steps_.at(halves_ - 1), row_steps_.at(halves_ - 1, rows)}))
        return multiply_in_16_bits(part, epilogue, workspace.dense, workspace.integers);
    }
    multiply<T>(part, epilogue, workspace.dense);
  }

 private:
  static constexpr bool kIsFloat = std::is_same_v<T, float>;
  static constexpr float kNotRounded = -2;

  Index inputs_;
  Index units_;
  Index halves_;
  bool may_round_;
  // For each half of the inputs, the last forward pass found this share of nonzeros, unless it is
  // kNotRounded, and gave the rows these steps.
  std::array<std::atomic<float>, 2> input_densities_{};
  Buffer<float> row_steps_;
};

}  // namespace fusemlp
