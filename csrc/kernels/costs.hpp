// Negative log-likelihoods, from the linear outputs z and the targets y.
//
// A cost is a struct that is listed in Costs at the end of this file. Its apply(outputs) returns
// each row's cost and sets the gradient in the same pass. If its outputs have different roles, such
// as means and scales, it sets `across_only`, so that each lane of a vector is another row. A
// classifier's link(outputs) sets the probabilities.
#pragma once

#include "kernels/activations.hpp"
#include "kernels/outputs.hpp"

namespace fusemlp {

// Limits a cost to the setting at `place`, if there is such a setting. Gradients are not capped.
template <class V>
V capped(V cost, std::span<const typename V::value_type> settings, std::size_t place) {
  return place < settings.size() ? select(cost > settings[place], V(settings[place]), cost) : cost;
}

// Softmax cross-entropy by log-sum-exp, against a label or a row of probabilities.
// Settings: the label smoothing, and perhaps a cap.
template <bool Soft>
struct Categorical {
  static constexpr std::string_view name = Soft ? "soft_categorical" : "categorical";
  static constexpr bool across_only = false;

  template <class Rows, class V = typename Rows::V>
  static V apply(const Rows& outputs) {
    const V top = outputs.largest_output();
    const V total = outputs.exponentiate(top);
    const V inverse = 1 / total;
    const V kept(1 - outputs.settings[0]);
    const V spread(outputs.settings[0] / static_cast<typename V::value_type>(outputs.width));
    const V cost = log(total) + outputs.sum([&](Index j) {
      const V given =
          Soft ? outputs.target(j) : select(outputs.position(j) == outputs.label(), V(1), V(0));
      const V wanted = fma(given, kept, spread);
      outputs.set_gradient(j, fms(outputs.result(j), inverse, wanted));
      return select(wanted == 0, V(0), wanted * (top - outputs.output(j)));
    });
    return capped(cost, outputs.settings, 1);
  }

  template <class Rows>
  static void link(const Rows& outputs) {
    outputs.softmax();
  }
};

// A sum over independent outputs of Term::of(z, y, length, settings).
template <class Term>
struct Independent {
  static constexpr bool across_only = false;

  template <class Rows, class V = typename Rows::V>
  static V apply(const Rows& outputs) {
    return outputs.sum([&](Index j) {
      const auto [value, slope] = Term::of(outputs.output(j), outputs.target(j),
                                           outputs.of_target(kLength, j), outputs.settings);
      outputs.set_gradient(j, slope * outputs.of_target(kSlopeFactor, j));
      return value * outputs.of_target(kCostFactor, j);
    });
  }
};

// softplus((1 - 2y) z) for y of 0 or 1, and linear in y between them. Settings: perhaps a cap.
struct Bernoulli : Independent<Bernoulli> {
  static constexpr std::string_view name = "bernoulli";
  template <class V>
  static ValueAndSlope<V> of(V z, V y, V /*length*/, auto settings) {
    const auto [value, tail] = Softplus::apply(-abs(z));
    const V wrong = select(z < 0, -y, 1 - y);
    return {capped(fma(z, wrong, value), settings, 0), wrong + select(z < 0, tail, -tail)};
  }

  template <class Rows>
  static void link(const Rows& outputs) {
    for (Index j = 0; j < outputs.size(); ++j) {
      outputs.set_result(j, Sigmoid::apply(outputs.output(j)).value);
    }
  }
};

struct Gaussian : Independent<Gaussian> {
  static constexpr std::string_view name = "gaussian";
  template <class V>
  static ValueAndSlope<V> of(V z, V y, V /*length*/, auto /*settings*/) {
    return {(z - y) * (z - y) * V(0.5), z - y};
  }
};

// Half the squared error, where a target of NaN is unknown and costs nothing.
struct PartialGaussian : Independent<PartialGaussian> {
  static constexpr std::string_view name = "partial_gaussian";
  template <class V>
  static ValueAndSlope<V> of(V z, V y, V length, auto settings) {
    return Gaussian::of(z, select(isnan(y), z, y), length, settings);
  }
};

// Half the squared error of an activation of z.
template <class Activation>
struct Bounded : Independent<Bounded<Activation>> {
  static constexpr std::string_view name =
      std::is_same_v<Activation, Tanh> ? "bounded_tanh" : "bounded_sigmoid";
  template <class V>
  static ValueAndSlope<V> of(V z, V y, V /*length*/, auto /*settings*/) {
    const auto [value, slope] = Activation::apply(z, V(0));
    return {(value - y) * (value - y) * V(0.5), (value - y) * slope};
  }
};

struct Laplace : Independent<Laplace> {
  static constexpr std::string_view name = "laplace";
  template <class V>
  static ValueAndSlope<V> of(V z, V y, V /*length*/, auto /*settings*/) {
    return {abs(z - y), sign(z - y)};
  }
};

// Settings: the error at which the square turns into a line.
struct Huber : Independent<Huber> {
  static constexpr std::string_view name = "huber";
  template <class V>
  static ValueAndSlope<V> of(V z, V y, V length, auto /*settings*/) {
    const V slope = clip(z - y, -length, length);
    return {slope * fnma(slope, V(0.5), z - y), slope};
  }
};

// exp(z) - y z + log(y!). With Stirling's series for log(y!) the large terms cancel before
// rounding.
struct Poisson : Independent<Poisson> {
  static constexpr std::string_view name = "poisson";
  template <class V>
  static ValueAndSlope<V> of(V z, V y, V /*length*/, auto /*settings*/) {
    // The series is good to 1e-13 from 8 up. Below, y! = (y + 8)! / ((y + 1) ... (y + 8)).
    const auto small = y < 8;
    const V n = select(small, y + 8, y);
    V rising(1);
    for (int i = 0; i < 8; ++i) rising *= select(small, n - V(i), V(1));
    V series(0);
    const V inverse = 1 / n;
    for (const double term :
         {-691. / 360360, 1. / 1188, -1. / 1680, 1. / 1260, -1. / 360, 1. / 12}) {
      series = fma(series, inverse * inverse, splat<V>(term));
    }
    const V log_n = log(n);
    const V rest = log(sqrt(n * splat<V>(2 * std::numbers::pi)) / rising) + series * inverse;
    const V rate = exp(z);
    // Near a large count, the first three terms are n (u - log(1 + u)), for the relative error u.
    const V error = (rate - n) * inverse;
    const V near = n * (error - log1p(error));
    const V far = (rate - n) + y * (log_n - z) + (n - y) * log_n;
    return {select(~small & (abs(error) < V(0.5)), near, far) + rest, rate - y};
  }
};

// Half the Tweedie deviance of the mean exp(z). Settings: the power p, above 1 and at most 2, where
// it is the gamma deviance.
struct Tweedie : Independent<Tweedie> {
  static constexpr std::string_view name = "tweedie";
  template <class V>
  static ValueAndSlope<V> of(V z, V y, V /*length*/, auto settings) {
    const V low(1 - settings[0]);
    const V high(2 - settings[0]);
    const V grown = exp(high * z);
    // In terms of u = log(y / mean), the large terms cancel before rounding.
    const auto is_zero = y == 0;
    const V u = log(select(is_zero, V(1), y)) - z;
    const V ratio = select(is_zero, V(0), exp(u));
    const V first = settings[0] == 2 ? u : expm1(high * u) / high;
    const V cost = select(is_zero, 1 / high, (first - expm1(u)) / low);
    return {grown * cost, grown * (1 - ratio)};
  }
};

// One normal density whose scale is floor + softplus(raw).
template <class V>
struct NormalTerm {
  NormalTerm(V mean, V raw, V y, V floor) {
    const auto [above, scale_slope] = Softplus::apply(raw);
    const V inverse = 1 / (floor + above);
    const V score = (mean - y) * inverse;
    cost = score * score * V(0.5) - log(inverse * splat<V>(0.3989422804014327));  // 1 / sqrt(2 pi)
    mean_slope = score * inverse;
    raw_slope = fnma(score, score, V(1)) * inverse * scale_slope;
  }
  V cost;
  V mean_slope;
  V raw_slope;
};

// Outputs: the means, then the raw scales. Settings: the least scale.
struct ScaledGaussian {
  static constexpr std::string_view name = "scaled_gaussian";
  static constexpr bool across_only = true;

  template <class Rows, class V = typename Rows::V>
  static V apply(const Rows& outputs) {
    const Index count = outputs.target_width;
    V cost(0);
    for (Index j = 0; j < count; ++j) {
      const NormalTerm<V> term(outputs.output(j), outputs.output(count + j), outputs.target(j),
                               outputs.of_target(kLength, j));
      cost += term.cost;
      outputs.set_gradient(j, term.mean_slope);
      outputs.set_gradient(count + j, term.raw_slope);
    }
    return cost;
  }
};

// Bishop's (1994) mixture density network, with diagonal Gaussians. Outputs: a logit for each
// component, then each component's means, then each one's raw scales. Settings: the least scale.
struct Mixture {
  static constexpr std::string_view name = "mixture";
  static constexpr bool across_only = true;

  template <class Rows, class V = typename Rows::V>
  static V apply(const Rows& outputs) {
    const Index count = outputs.target_width;
    Rows prior = outputs;
    prior.width = outputs.width / (1 + 2 * count);
    const Index components = prior.width;
    const Index to_raw = components * count;
    const V prior_top = prior.largest_output();
    const V prior_total = prior.exponentiate(prior_top);
    // The results hold each component's log of prior times density, then the slopes of its cost.
    for (Index k = 0; k < components; ++k) {
      V joint = outputs.output(k) - prior_top;
      for (Index j = 0, at = components + k * count; j < count; ++j, ++at) {
        const NormalTerm<V> term(outputs.output(at), outputs.output(at + to_raw), outputs.target(j),
                                 outputs.of_target(kLength, j));
        joint -= term.cost;
        outputs.set_result(at, term.mean_slope);
        outputs.set_result(at + to_raw, term.raw_slope);
      }
      outputs.set_result(k, joint);
    }
    Rows posterior = prior;
    posterior.values = outputs.results;
    const V top = posterior.largest_output();
    const V total = posterior.exponentiate(top);
    for (Index k = 0; k < components; ++k) {
      const V share = outputs.result(k) / total;
      outputs.set_gradient(k, exp(outputs.output(k) - prior_top) / prior_total - share);
      for (Index j = 0, at = components + k * count; j < count; ++j, ++at) {
        for (const Index place : {at, at + to_raw}) {
          outputs.set_gradient(place, select(share == 0, V(0), share * outputs.result(place)));
        }
      }
    }
    return log(prior_total / total) - top;
  }
};

// The pinball loss, summed over levels. The lowest quantile is linear, and each further one adds a
// softplus, so they cannot cross. Outputs: level after level. Settings: the ascending levels.
struct Quantile {
  static constexpr std::string_view name = "quantile";
  static constexpr bool across_only = true;

  template <class Rows, class V = typename Rows::V>
  static V apply(const Rows& outputs) {
    const Index count = outputs.target_width;
    const Index levels = std::ssize(outputs.settings);
    V cost(0);
    for (Index j = 0; j < count; ++j) {
      V error = -outputs.target(j);
      V slopes(0);
      for (Index level = 0; level < levels; ++level) {
        const V z = outputs.output(level * count + j);
        error += level == 0 ? z : Softplus::apply(z).value;
        V slope = select(error > 0, V(1), V(0)) - outputs.settings[level];
        cost = fma(error, slope * outputs.of_target(kCostFactor, j), cost);
        slope *= outputs.of_target(kSlopeFactor, j);
        slopes += slope;
        outputs.set_result(level * count + j, slope);
      }
      // An output moves its own quantile and all those above it.
      for (Index level = 0, at = j; level < levels; ++level, at += count) {
        const V own = outputs.result(at);
        outputs.set_gradient(
            at, level == 0 ? slopes : slopes * Sigmoid::apply(outputs.output(at)).value);
        slopes -= own;
      }
    }
    return cost;
  }
};

using Costs = Registry<Categorical<false>, Categorical<true>, Bernoulli, Gaussian, PartialGaussian,
                       Laplace, Huber, Poisson, Tweedie, ScaledGaussian, Mixture, Quantile,
                       Bounded<Tanh>, Bounded<Sigmoid>>;

}  // namespace fusemlp
