// What an affine stage does with the sums of its forward and backward products.
#pragma once

#include <limits>

#include "kernels/activations.hpp"
#include "kernels/epilogue.hpp"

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
    const auto [value, slope] =
        Activation::apply(sum + load(to.addend.at(row, column)), Vec<T>(to.setting));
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
  Footprint<T> footprint{.written = {value.data}, .stride = value.stride};

  [[gnu::always_inline]] void operator()(Index row, Index column, Vec<T> sum) const {
    const Vec<T> x = sum + load(addend.at(row, column));
    store(value.at(row, column), select(x < floor, Vec<T>(floor), x));
  }
};

// Takes a gradient back through an activation, whose slope is stored or follows from its value.
template <class T>
struct Gate {
  using Context = Gate;
  enum class Kind : std::uint8_t { kOpen, kRelu, kByValue, kStored };

  Matrix<T> gradient;
  Kind kind = Kind::kOpen;
  const T* source = nullptr;  // values or slopes, with the gradient's stride
  std::array<T, 2> slope_by_value{};
  Footprint<T> footprint{.written = {gradient.data}, .read = source, .stride = gradient.stride};

  [[gnu::always_inline]] void operator()(Index row, Index column, Vec<T> sum) const {
    const Index at = row * gradient.stride + column;
    if (kind == Kind::kRelu) {
      sum = select(load(source + at) > 0, sum, Vec<T>(0));
    } else if (kind == Kind::kByValue) {
      const Vec<T> y = load(source + at);
      sum *= fma(y, slope_by_value[1] - y, Vec<T>(slope_by_value[0]));
    } else if (kind == Kind::kStored) {
      sum *= load(source + at);
    }
    store(gradient.data + at, sum);
  }
};

// The gate of an activation, without its matrices.
template <class T>
Gate<T> gate_of(std::string_view name) {
  using Kind = typename Gate<T>::Kind;
  Gate<T> gate{{}, Kind::kStored};
  Activations::find(name, [&]<class Activation>(Activation) {
    if constexpr (std::is_same_v<Activation, Identity>) gate.kind = Kind::kOpen;
    if constexpr (std::is_same_v<Activation, Relu>) gate.kind = Kind::kRelu;
    if constexpr (requires { Activation::slope_by_value; }) {
      gate.kind = Kind::kByValue;
      std::ranges::copy(Activation::slope_by_value, gate.slope_by_value.begin());
    }
  });
  return gate;
}

}  // namespace fusemlp
