#include "kernels/summaries.hpp"

#include "kernels/exponentials.hpp"
#include "kernels/patches.hpp"

namespace fusemlp {
namespace {

// A Newton step of less than this share of the narrowest scale leaves an error of about its square.
constexpr double kLastStep = 1e-8;
// At least every other round halves the bracket or the step, and float64 spans 2,100 halvings.
constexpr int kMostRounds = 4200;
// A narrower component, such as a point mass, counts as this wide, so that its density is finite.
constexpr double kLeastScale = 1e-300;
// The normal density is 2e-306 at this many scales from the mean, and erfc is still accurate.
constexpr double kFarthestScore = 37.5;

// Finds a tile of a mixture's quantiles by Newton's method, and bisects wherever a step would leave
// the bracket or fails to shrink. The upper half is the lower half of the mirrored mixture, so
// both tails keep their digits.
class QuantileSearch {
 public:
  QuantileSearch(const NormalMixture& mixture, const Patch& patch, double level)
      : mixture_(mixture),
        patch_(patch),
        sign_(level > 0.5 ? -1 : 1),
        tail_(std::min(level, 1 - level)) {}

  const PatchBuffer<double>& run(double score) {
    start(-std::abs(score));
    for (int round = 0; round < kMostRounds; ++round) {
      evaluate();
      if (!advance()) break;
    }
    patch_.map(guess_, [&](Doubles x) { return x * sign_; }, guess_);
    return guess_;
  }

 private:
  // Calls body(at, weight, location, scale) for each component, at each vector still searching.
  template <class Body>
  [[gnu::flatten]] void for_components(const Body& body) const {
    const Index outputs = mixture_.locations.columns / mixture_.weights.columns;
    for (Index which = 0; which < mixture_.weights.columns; ++which) {
      PatchBuffer<double> weights;
      PatchBuffer<double> locations;
      PatchBuffer<double> scales;
      // Every output of a row reads the same weight.
      Source column = mixture_.weights;
      column.data = static_cast<const double*>(column.data) + which * column.column_step;
      column.column_step = 0;
      patch_.read(column, weights);
      patch_.read(mixture_.locations, locations, which * outputs);
      patch_.read(mixture_.scales, scales, which * outputs);
      for (Index at = 0; at < patch_.size(); at += kLanes<double>) {
        if (any(load(&step_[at]) > 0))
          body(at, load(&weights[at]), load(&locations[at]) * sign_, load(&scales[at]));
      }
    }
  }

  // The components' own quantiles bracket the mixture's, and their mean is the first guess.
  void start(double score) {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    for (auto* buffer : {&low_, &narrowest_, &step_}) fill(*buffer, kInfinity);
    fill(high_, -kInfinity);
    fill(guess_, 0);
    for_components([&](Index at, Doubles weight, Doubles location, Doubles scale) {
      const Doubles own = location + scale * score;
      store(&low_[at], min(own, load(&low_[at])));
      store(&high_[at], max(own, load(&high_[at])));
      store(&narrowest_[at], min(scale, load(&narrowest_[at])));
      store(&guess_[at], load(&guess_[at]) + weight * own);
    });
    std::fill(step_.data() + patch_.size(), step_.data() + patch_.padded_size(), 0);
  }

  // Sets the probability below each guess, and the density at it.
  void evaluate() {
    fill(below_, 0);
    fill(density_, 0);
    for_components([&](Index at, Doubles weight, Doubles location, Doubles scale) {
      const Doubles inverse = (1 / std::numbers::sqrt2) / max(scale, Doubles(kLeastScale));
      const Doubles farthest(kFarthestScore / std::numbers::sqrt2);
      const Doubles x = min(max((location - load(&guess_[at])) * inverse, -farthest), farthest);
      const Doubles height = bounded_exp(-x * x) * std::numbers::inv_sqrtpi;
      store(&below_[at], load(&below_[at]) + 0.5 * weight * erfc(x));
      store(&density_[at], load(&density_[at]) + weight * inverse * height);
    });
  }

  // Moves the guesses, and returns whether any of them is still searching.
  [[gnu::flatten]] bool advance() {
    bool is_searching = false;
    for (Index at = 0; at < patch_.size(); at += kLanes<double>) {
      const Doubles guess = load(&guess_[at]);
      const Doubles before = load(&step_[at]);
      if (!any(before > 0)) continue;
      const Doubles lack = tail_ - load(&below_[at]);
      const Doubles low = select(lack > 0, guess, load(&low_[at]));
      const Doubles high = select(lack > 0, load(&high_[at]), guess);
      const Doubles change = lack / load(&density_[at]);
      const Doubles newton = guess + change;
      const auto is_last = abs(change) <= kLastStep * load(&narrowest_[at]);
      const auto is_sound = (newton > low) & (newton < high) & (abs(change) < 0.5 * before);
      const Doubles next = select(is_last | is_sound, newton, 0.5 * low + 0.5 * high);
      const auto goes_on = (before > 0) & !is_last & (next > low) & (next < high);
      store(&low_[at], low);
      store(&high_[at], high);
      store(&guess_[at], select(before > 0, next, guess));
      store(&step_[at], select(goes_on, abs(next - guess), Doubles(0)));
      is_searching = is_searching || any(goes_on);
    }
    return is_searching;
  }

  void fill(PatchBuffer<double>& buffer, double value) const {
    std::fill_n(buffer.data(), patch_.padded_size(), value);
  }

  PatchBuffer<double> low_;
  PatchBuffer<double> high_;
  PatchBuffer<double> guess_;
  PatchBuffer<double> step_;  // the length of the last one, or 0 once the search has ended
  PatchBuffer<double> narrowest_;
  PatchBuffer<double> below_;
  PatchBuffer<double> density_;
  NormalMixture mixture_;
  Patch patch_;
  double sign_;
  double tail_;
};

}  // namespace

template <class T>
void shift_locations(const Source& locations, const Source& scales, double factor, Range rows,
                     T* results) {
  const auto shift = [by = splat<Vec<T>>(factor)](Vec<T> centre, Vec<T> scale) {
    return centre + scale * by;
  };
  for_patches(rows, locations.columns, [&](const Patch& patch) {
    PatchBuffer<T> centres;
    PatchBuffer<T> widths;
    patch.map_into(results, locations.columns, shift, patch.items(locations, centres),
                   patch.items(scales, widths));
  });
}

template <class T>
void bernoulli_moments(const Source& logits, bool is_deviation, Range rows, T* results) {
  const auto mean = [](Vec<T> z) { return logistic(z); };
  const auto deviation = [](Vec<T> z) {
    const Vec<T> root_odds = bounded_exp(abs(z) * T{-0.5});
    return root_odds / fma(root_odds, root_odds, Vec<T>(1));
  };
  for_patches(rows, logits.columns, [&](const Patch& patch) {
    PatchBuffer<T> buffer;
    const T* z = patch.items(logits, buffer);
    is_deviation ? patch.map_into(results, logits.columns, deviation, z)
                 : patch.map_into(results, logits.columns, mean, z);
  });
}

void mixture_quantiles(const NormalMixture& mixture, double level, double score, Range rows,
                       double* results) {
  const Index outputs = mixture.locations.columns / mixture.weights.columns;
  for_patches(rows, outputs, [&](const Patch& patch) {
    QuantileSearch search(mixture, patch, level);
    patch.write(search.run(score), results, outputs);
  });
}

template void shift_locations(const Source&, const Source&, double, Range, float*);
template void shift_locations(const Source&, const Source&, double, Range, double*);
template void bernoulli_moments(const Source&, bool, Range, float*);
template void bernoulli_moments(const Source&, bool, Range, double*);

}  // namespace fusemlp
