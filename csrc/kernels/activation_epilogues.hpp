// Activations as epilogues: of the forward product, and of the backward product of the next layer.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "kernels/product.hpp"

namespace fusemlp {

// How the backward pass finds an activation's slope.
enum class Slope : std::uint8_t { kOne, kRelu, kByValue, kStored };

// value = activation(sum + addend)
template <class T>
struct ForwardTarget {
  Matrix<T> addend;  // the bias, with a stride of 0, or sums that include it
  Matrix<T> value;
  Matrix<T> slope{};  // where slopes are kept, if they are
  Index width = 0;
  T setting = 0;
};

// gradient = sum * slope
template <class T>
struct BackwardTarget {
  Matrix<T> gradient;
  Slope slope = Slope::kOne;
  const T* source = nullptr;  // values or slopes, with the gradient's stride
  std::array<T, 2> slope_by_value{};

  // It holds a pointer to this target.
  [[nodiscard]] Epilogue<T> epilogue() const;
};

// An activation with the buffer for its slopes.
template <class T>
class ActivationEpilogues {
 public:
  // `backward_rows` is 0 if there will be no backward pass.
  ActivationEpilogues(std::string_view name, T setting, Matrix<T> addend, Matrix<T> value,
                      Index width, Index backward_rows);

  // It holds a pointer to this object.
  [[nodiscard]] Epilogue<T> forward() const;
  [[nodiscard]] BackwardTarget<T> backward(Matrix<T> gradient) const;
  [[nodiscard]] bool is_cheap() const { return slope_ <= Slope::kRelu; }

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
