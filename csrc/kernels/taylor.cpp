// Compiles each activation for Taylor numbers.
#include "kernels/taylor.hpp"

#include "kernels/activations.hpp"
#include "kernels/taylor_number.hpp"

namespace fusemlp {
namespace {

// These three are not activations, but links and parts of layers.

struct Exp {
  static constexpr std::string_view name = "exp";
  template <class V>
  static ValueAndSlope<V> apply(V x, V /*setting*/) {
    const V y = exp(x);
    return {y, y};
  }
};

struct Reciprocal {
  static constexpr std::string_view name = "reciprocal";
  template <class V>
  static ValueAndSlope<V> apply(V x, V /*setting*/) {
    const V y = 1 / x;
    return {y, -y * y};
  }
};

// 1 / sqrt(x + setting)
struct InverseRoot {
  static constexpr std::string_view name = "inverse_root";
  template <class V>
  static ValueAndSlope<V> apply(V x, V setting) {
    const V y = 1 / sqrt(x + setting);
    return {y, -0.5 * y / (x + setting)};
  }
};

}  // namespace

template <class T>
template <class Function, int Order>
[[gnu::flatten]] void TaylorFunction<T>::expand(std::span<Series> all, T setting) {
  using Number = TaylorNumber<Vec<T>, Order>;
  for (Series& series : all) {
    Number x(series.value[0]);
    if constexpr (Order > 0) x.c[1] = Vec<T>(1);
    const ValueAndSlope<Number> result = Function::apply(x, Number(setting));
    series.value[0] = result.value.c[0];
#pragma GCC unroll 8
    for (int k = 0; k <= Order; ++k) {
      series.slope[k] = result.slope.c[k];
      if (k < Order) series.value[k + 1] = result.slope.c[k] * (T{1} / static_cast<T>(k + 1));
    }
  }
}

template <class T>
TaylorFunction<T>::TaylorFunction(std::string_view name, T setting, const TaylorTable& table)
    : table_(table), setting_(setting) {
  // Odd orders take the next even one, which halves the code.
  const auto choose = [&]<class Function>(Function) {
    expand_ = table.order() == 0   ? expand<Function, 0>
              : table.order() <= 2 ? expand<Function, 2>
                                   : expand<Function, kMostOrder>;
  };
  Activations::With<Exp, Reciprocal, InverseRoot>::find(name, choose);
}

template class TaylorFunction<float>;
template class TaylorFunction<double>;

}  // namespace fusemlp
