// Negative log-likelihoods, from the linear outputs z and the targets y.
//
// apply(group) returns each row's cost and sets its gradient in the same pass. A cost whose outputs
// play different parts sets `across_only`. A classifier's link(group) sets the probabilities.
#pragma once

#include "kernels/activations.hpp"
#include "kernels/group.hpp"

namespace fusemlp {

// The cost, or the setting at `place` if there is one and it is less. Gradients are not capped.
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

  template <class G, class V = typename G::V>
  static V apply(const G& group) {
    const V top = group.largest_output();
    const V total = group.exponentiate(top);
    const V inverse = 1 / total;
    const V kept(1 - group.settings[0]);
    const V spread(group.settings[0] / static_cast<typename V::value_type>(group.width));
    const V cost = log(total) + group.sum([&](Index j) {
      const V given =
          Soft ? group.target(j) : select(group.position(j) == group.label(), V(1), V(0));
      const V wanted = fma(given, kept, spread);
      group.set_gradient(j, fms(group.result(j), inverse, wanted));
      return select(wanted == 0, V(0), wanted * (top - group.output(j)));
    });
    return capped(cost, group.settings, 1);
  }

  template <class G>
  static void link(const G& group) {
    group.softmax();
  }
};

// A sum over independent outputs of Term::of(z, y, settings).
template <class Term>
struct Independent {
  static constexpr bool across_only = false;

  template <class G, class V = typename G::V>
  static V apply(const G& group) {
    return group.sum([&](Index j) {
      const auto [value, slope] = Term::of(group.output(j), group.target(j), group.settings);
      group.set_gradient(j, slope);
      return value;
    });
  }
};

// softplus((1 - 2y) z) for y of 0 or 1, and linear in y between them. Settings: perhaps a cap.
struct Bernoulli : Independent<Bernoulli> {
  static constexpr std::string_view name = "bernoulli";
  template <class V>
  static ValueAndSlope<V> of(V z, V y, auto settings) {
    const auto [value, tail] = Softplus::apply(-abs(z));
    const V wrong = select(z < 0, -y, 1 - y);
    return {capped(fma(z, wrong, value), settings, 0), wrong + select(z < 0, tail, -tail)};
  }

  template <class G>
  static void link(const G& group) {
    for (Index j = 0; j < group.size(); ++j) {
      group.set_result(j, Sigmoid::apply(group.output(j)).value);
    }
  }
};

struct Gaussian : Independent<Gaussian> {
  static constexpr std::string_view name = "gaussian";
  template <class V>
  static ValueAndSlope<V> of(V z, V y, auto /*settings*/) {
    return {(z - y) * (z - y) * V(0.5), z - y};
  }
};

struct Laplace : Independent<Laplace> {
  static constexpr std::string_view name = "laplace";
  template <class V>
  static ValueAndSlope<V> of(V z, V y, auto /*settings*/) {
    return {abs(z - y), sign(z - y)};
  }
};

// Settings: the error at which the square turns into a line.
struct Huber : Independent<Huber> {
  static constexpr std::string_view name = "huber";
  template <class V>
  static ValueAndSlope<V> of(V z, V y, auto settings) {
    const V slope = clip(z - y, V(-settings[0]), V(settings[0]));
    return {slope * fnma(slope, V(0.5), z - y), slope};
  }
};

// exp(z) - y z + log(y!). With Stirling's series for log(y!) the large terms cancel before
// rounding.
struct Poisson : Independent<Poisson> {
  static constexpr std::string_view name = "poisson";
  template <class V>
  static ValueAndSlope<V> of(V z, V y, auto /*settings*/) {
    // The series is good to 1e-13 from 8 up. Below, log(y!) = log((y + 8)!) - log((y + 1)...(y +
    // 8)).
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
    return {(rate - n) + y * (log_n - z) + (n - y) * log_n + rest, rate - y};
  }
};

// The cost y z, whose gradient is the target: it sends a given gradient back through a network.
struct Linear : Independent<Linear> {
  static constexpr std::string_view name = "linear";
  template <class V>
  static ValueAndSlope<V> of(V z, V y, auto /*settings*/) {
    return {y * z, y};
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

  template <class G, class V = typename G::V>
  static V apply(const G& group) {
    const Index count = group.target_width;
    V cost(0);
    for (Index j = 0; j < count; ++j) {
      const NormalTerm<V> term(group.output(j), group.output(count + j), group.target(j),
                               V(group.settings[0]));
      cost += term.cost;
      group.set_gradient(j, term.mean_slope);
      group.set_gradient(count + j, term.raw_slope);
    }
    return cost;
  }
};

// Bishop's (1994) mixture density network, with diagonal Gaussians. Outputs: a logit for each
// component, then each component's means, then each one's raw scales. Settings: the least scale.
struct Mixture {
  static constexpr std::string_view name = "mixture";
  static constexpr bool across_only = true;

  template <class G, class V = typename G::V>
  static V apply(const G& group) {
    const Index count = group.target_width;
    G prior = group;
    prior.width = group.width / (1 + 2 * count);
    const Index components = prior.width;
    const Index to_raw = components * count;
    const V prior_top = prior.largest_output();
    const V prior_total = prior.exponentiate(prior_top);
    // The results hold each component's log of prior times density, then the slopes of its cost.
    for (Index k = 0; k < components; ++k) {
      V joint = group.output(k) - prior_top;
      for (Index j = 0, at = components + k * count; j < count; ++j, ++at) {
        const NormalTerm<V> term(group.output(at), group.output(at + to_raw), group.target(j),
                                 V(group.settings[0]));
        joint -= term.cost;
        group.set_result(at, term.mean_slope);
        group.set_result(at + to_raw, term.raw_slope);
      }
      group.set_result(k, joint);
    }
    G posterior = prior;
    posterior.outputs = group.results;
    const V top = posterior.largest_output();
    const V total = posterior.exponentiate(top);
    for (Index k = 0; k < components; ++k) {
      const V share = group.result(k) / total;
      group.set_gradient(k, exp(group.output(k) - prior_top) / prior_total - share);
      for (Index j = 0, at = components + k * count; j < count; ++j, ++at) {
        for (const Index place : {at, at + to_raw}) {
          group.set_gradient(place, select(share == 0, V(0), share * group.result(place)));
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

  template <class G, class V = typename G::V>
  static V apply(const G& group) {
    const Index count = group.target_width;
    const Index levels = std::ssize(group.settings);
    V cost(0);
    for (Index j = 0; j < count; ++j) {
      V error = -group.target(j);
      V slopes(0);
      for (Index level = 0; level < levels; ++level) {
        const V z = group.output(level * count + j);
        error += level == 0 ? z : Softplus::apply(z).value;
        const V slope = select(error > 0, V(1), V(0)) - group.settings[level];
        cost = fma(error, slope, cost);
        slopes += slope;
        group.set_result(level * count + j, slope);
      }
      // An output moves its own quantile and all those above it.
      for (Index level = 0, at = j; level < levels; ++level, at += count) {
        const V own = group.result(at);
        group.set_gradient(at,
                           level == 0 ? slopes : slopes * Sigmoid::apply(group.output(at)).value);
        slopes -= own;
      }
    }
    return cost;
  }
};

using Costs = Registry<Categorical<false>, Categorical<true>, Bernoulli, Gaussian, Laplace, Huber,
                       Poisson, Linear, ScaledGaussian, Mixture, Quantile>;

}  // namespace fusemlp
