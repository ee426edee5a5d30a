// What an affine stage does with the sums of its forward and backward products.
#pragma once

#include <limits>

#include "kernels/activations.hpp"
#include "kernels/epilogue.hpp"
#include "kernels/knob.hpp"

namespace fusemlp {

template <class T>
struct ForwardTarget {
  Matrix<T> addend;  // the bias, with a stride of 0, or sums that include it
  Matrix<T> value;
  Matrix<T> slope;
  Index width;
  T setting;
};

// Completes a sum and applies any activation.
template <class T, class Activation, bool KeepSlope>
struct Activate {
  using Context = ForwardTarget<T>;
  Context to;

  [[gnu::always_inline]] void operator()(Index row, Index column, Vec<T> sum) const {
    const auto [value, slope] = Activation::apply(sum + load(to.addend.at(row, column)), Vec<T>(to.setting));
    store(to.value.at(row, column), first_lanes(value, to.width - column));
    if constexpr (KeepSlope) store(to.slope.at(row, column), slope);
  }
};

// Completes a sum and raises it to a floor: 0 for a ReLU, minus infinity for no activation.
template <class T>
struct Rectify {
  using Context = Rectify;
  Matrix<T> addend;
  Matrix<T> value;
  T floor;
  static constexpr Footprint<T> footprint{};

  [[gnu::always_inline]] void operator()(Index row, Index column, Vec<T> sum) const {
    const Vec<T> x = sum + load(addend.at(row, column));
    store(value.at(row, column), select(x < floor, Vec<T>(floor), x));
  }
};

// Takes a gradient back through an activation. A ReLU's slope is read from its value.
template <class T>
struct Gate {
  using Context = Gate;
  enum class Kind : std::uint8_t { kOpen, kRelu, kSlope };

  Matrix<T> gradient;
  Kind kind = Kind::kOpen;
  const T* source = nullptr;  // values or slopes, with the gradient's stride
  static constexpr Footprint<T> footprint{};

  [[gnu::always_inline]] void operator()(Index row, Index column, Vec<T> sum) const {
    const Index at = row * gradient.stride + column;
    if (kind == Kind::kRelu) sum = select(load(source + at) > 0, sum, Vec<T>(0));
    if (kind == Kind::kSlope) sum *= load(source + at);
    store(gradient.data + at, sum);
  }
};

}  // namespace fusemlp
