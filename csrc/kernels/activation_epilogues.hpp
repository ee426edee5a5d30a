// Activations as epilogues. The forward product applies an activation, and the next layer's
// backward product multiplies by its slope.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "kernels/product.hpp"

namespace fusemlp {

// How the backward pass finds an activation's slope.
enum class Slope : std::uint8_t { kOne, kRelu, kByValue, kStored };

// The operands of a forward epilogue, which computes value = activation(sum + addend).
template <class T>
struct ForwardTarget {
  // The addend is the bias, with a stride of 0, or partial sums that include it.
  Matrix<T> addend;
  Matrix<T> value;
  // If the backward pass needs the slopes, they are stored here.
  Matrix<T> slope{};
  Index width = 0;
  T setting = 0;
};

// The operands of a backward epilogue, which computes gradient = sum * slope.
template <class T>
struct BackwardTarget {
  Matrix<T> gradient;
  Slope slope = Slope::kOne;
  // The slope is found from these values or stored slopes, which have the gradient's stride.
  const T* source = nullptr;
  std::array<T, 2> slope_by_value{};

  // The epilogue holds a pointer to this target.
  [[nodiscard]] Epilogue<T> epilogue() const;
};

// Makes the forward and backward epilogues of a named activation, and owns the buffer for its
// slopes.
template <class T>
class ActivationEpilogues {
 public:
  // `backward_rows` is 0 if there will be no backward pass.
  ActivationEpilogues(std::string_view name, T setting, Matrix<T> addend, Matrix<T> value,
                      Index width, Index backward_rows);

  // The epilogue holds a pointer to this object.
  [[nodiscard]] Epilogue<T> forward() const;
  [[nodiscard]] BackwardTarget<T> backward(Matrix<T> gradient) const;
  // Roughly the cycles that a vector takes in the forward pass.
  [[nodiscard]] Index cycles() const {
    return slope_ <= Slope::kRelu ? machine::kCheapVector : machine::kSmoothVector;
  }

 private:
  Slope slope_ = Slope::kStored;
  std::array<T, 2> slope_by_value_{};
  Buffer<T> slopes_;
  ForwardTarget<T> target_;
  BlockFunction<T> function_ = nullptr;
  const Tiles<T>* tiles_ = nullptr;
};

std::vector<std::string_view> activation_names();

}  // namespace fusemlp
