// Compiles each activation into the epilogues of the forward and backward products.
#include "kernels/activation_epilogues.hpp"

#include <limits>

#include "kernels/activations.hpp"
#include "kernels/tile.hpp"

namespace fusemlp {
namespace {

// Adds the bias to a sum, and applies any activation.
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

// Adds the bias to a sum, and takes the maximum of that and the setting, which is 0 for a ReLU and
// minus infinity for no activation.
template <class T>
struct Rectify {
  using Context = ForwardTarget<T>;
  Context to;

  [[gnu::always_inline]] void operator()(Index row, Index column, Vec<T> sum) const {
    const Vec<T> x = sum + load(to.addend.at(row, column));
    store(to.value.at(row, column), select(x < to.setting, Vec<T>(to.setting), x));
  }
};

// Takes a gradient back through an activation.
template <class T>
struct ApplySlope {
  using Context = BackwardTarget<T>;
  Context to;

  [[gnu::always_inline]] void operator()(Index row, Index column, Vec<T> sum) const {
    const Index at = row * to.gradient.stride + column;
    if (to.slope == Slope::kRelu) {
      sum = select(load(to.source + at) > 0, sum, Vec<T>(0));
    } else if (to.slope == Slope::kByValue) {
      const Vec<T> y = load(to.source + at);
      sum *= fma(y, to.slope_by_value[1] - y, Vec<T>(to.slope_by_value[0]));
    } else if (to.slope == Slope::kStored) {
      sum *= load(to.source + at);
    }
    store(to.gradient.data + at, sum);
  }
};

}  // namespace

template <class T>
Epilogue<T> BackwardTarget<T>::epilogue() const {
  const Footprint<T> footprint{.stride = gradient.stride, .written = gradient.data, .read = source};
  return {run_on_block<T, ApplySlope<T>>, this, footprint, &kTiles<T, ApplySlope<T>>};
}

template <class T>
ActivationEpilogues<T>::ActivationEpilogues(std::string_view name, T setting, Matrix<T> addend,
                                            Matrix<T> value, Index width, Index backward_rows)
    : target_{addend, value, {}, width, setting} {
  Activations::find(name, [&]<class Activation>(Activation) {
    constexpr bool kIsRelu = std::is_same_v<Activation, Relu>;
    if constexpr (kIsRelu || std::is_same_v<Activation, Identity>) {
      slope_ = kIsRelu ? Slope::kRelu : Slope::kOne;
      target_.setting = kIsRelu ? 0 : -std::numeric_limits<T>::infinity();
      function_ = run_on_block<T, Rectify<T>>;
      tiles_ = &kTiles<T, Rectify<T>>;
    } else if constexpr (requires { Activation::slope_by_value; }) {
      slope_ = Slope::kByValue;
      slope_by_value_ = {Activation::slope_by_value[0], Activation::slope_by_value[1]};
      function_ = run_on_block<T, Activate<T, Activation, false>>;
    } else {
      function_ = backward_rows > 0 ? run_on_block<T, Activate<T, Activation, true>>
                                    : run_on_block<T, Activate<T, Activation, false>>;
    }
  });
  if (slope_ == Slope::kStored && backward_rows > 0) {
    slopes_ = Buffer<T>(backward_rows, width);
    target_.slope = slopes_;
  }
}

template <class T>
Epilogue<T> ActivationEpilogues<T>::forward() const {
  const Footprint<T> footprint{.stride = target_.value.stride,
                               .written = target_.value.data,
                               .other = slopes_.data,
                               .others = slopes_.data != nullptr ? 1 : 0};
  return {function_, &target_, footprint, tiles_};
}

template <class T>
BackwardTarget<T> ActivationEpilogues<T>::backward(Matrix<T> gradient) const {
  if (slope_ == Slope::kOne) return {gradient};
  return {gradient, slope_, slope_ == Slope::kStored ? slopes_.data : target_.value.data,
          slope_by_value_};
}

std::vector<std::string_view> activation_names() { return Activations::names(); }

template struct BackwardTarget<float>;
template struct BackwardTarget<double>;
template class ActivationEpilogues<float>;
template class ActivationEpilogues<double>;

}  // namespace fusemlp
