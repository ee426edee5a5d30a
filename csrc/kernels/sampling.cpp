#include "kernels/sampling.hpp"

#include <bit>

#include "base/random.hpp"
#include "kernels/costs.hpp"
#include "kernels/patches.hpp"

namespace fusemlp {
namespace {

// Returns the key of the random numbers for a tile of a matrix of that width.
std::uint64_t key_of(std::uint64_t seed, const Patch& patch, Index width) {
  return draw(seed, patch.rows.begin * width + patch.columns.begin);
}

// Fills a buffer with numbers that are uniform between 0 and 1, and never either of those.
void draw_uniforms(std::uint64_t key, Index count, double* to) {
#pragma omp simd
  for (Index i = 0; i < count; ++i) {
    // These are the bits of a number from 1 up to 2.
    const std::uint64_t bits = draw(key, i) >> 12U | std::bit_cast<std::uint64_t>(1.0);
    to[i] = std::bit_cast<double>(bits) - (1 - 0x1p-53);
  }
}

// Turns an even number of uniform vectors into normal ones (Box and Muller, 1958).
[[gnu::flatten]] void make_normal(double* values, Index count) {
  double* others = values + count / 2;
  for (Index at = 0; at < count / 2; at += kLanes<double>) {
    const Doubles radius = sqrt(-2.0 * log(load(values + at)));
    // Sine and cosine are quickest within pi / 4 of zero, so the angle is doubled twice.
    auto [sine, cosine] = sincos((load(others + at) - 0.5) * (std::numbers::pi / 2));
    for (int i = 0; i < 2; ++i) {
      const Doubles doubled = 2.0 * sine * cosine;
      cosine = (cosine - sine) * (cosine + sine);
      sine = doubled;
    }
    store(values + at, radius * cosine);
    store(others + at, radius * sine);
  }
}

Doubles laplace_quantile(Doubles level) {
  const Doubles tail = log(2.0 * min(level, 1.0 - level));
  return select(level < 0.5, tail, -tail);
}

// Above this rate, rejection is quicker than summing probabilities.
constexpr double kMostSummedRate = 32;

// Sums the probabilities of the counts up to `level`, or returns -1 if that would take too long.
Doubles poisson_quantile(Doubles log_rate, Doubles level) {
  const Doubles rate = exp(log_rate);
  const auto is_small = rate <= kMostSummedRate;
  Doubles term = bounded_exp(-rate);
  Doubles total = term;
  Doubles count = select(is_small, Doubles(0), Doubles(-1));
  auto is_below = is_small & (total < level);
  for (int next = 1; any(is_below); ++next) {
    count = select(is_below, count + 1, count);
    term *= rate * (1.0 / next);
    const Doubles before = std::exchange(total, total + term);
    is_below = is_below & (total < level) & (total > before);
  }
  return count;
}

// Tries once to draw at a large rate, by transformed rejection (Hoermann, 1993, algorithm PTRS).
// Returns -1 for a rejected draw.
Doubles try_poisson(Doubles log_rate, Doubles first, Doubles second) {
  const Doubles rate = exp(log_rate);
  const Doubles b = 0.931 + 2.53 * sqrt(rate);
  const Doubles a = 0.02483 * b - 0.059;
  const Doubles centred = first - 0.5;
  const Doubles edge = 0.5 - abs(centred);
  const Doubles count = floor((2.0 * a / edge + b) * centred + rate + 0.43);
  const Doubles height = second * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b);
  const Doubles cost =
      Poisson::of(log_rate, max(count, Doubles(0)), b, std::span<const double>()).value;
  return select((count >= 0) & (log(height) <= -cost), count, Doubles(-1));
}

// Replaces each count of -1 with a draw by rejection, unless its rate is NaN or too large to count.
void draw_large_counts(std::uint64_t key, Index size, const PatchBuffer<double>& log_rates,
                       PatchBuffer<double>& counts) {
  constexpr double kMostLogRate = 15 * std::numbers::ln10;
  for (std::uint64_t round = 0;; ++round) {
    PatchBuffer<Index> places;
    PatchBuffer<double> tried;
    Index left = 0;
    for (Index at = 0; at < size; ++at) {
      places[left] = at;
      tried[left] = log_rates[at];
      left += static_cast<Index>(counts[at] < 0 && log_rates[at] <= kMostLogRate);
    }
    if (left == 0) return;
    const Patch pending{{0, 1}, {0, left}};
    std::fill(tried.data() + left, tried.data() + pending.padded_size(), tried[0]);
    PatchBuffer<double> first;
    PatchBuffer<double> second;
    draw_uniforms(draw(key, 2 * round), pending.padded_size(), first.data());
    draw_uniforms(draw(key, 2 * round + 1), pending.padded_size(), second.data());
    pending.map(tried, try_poisson, tried, first, second);
    for (Index i = 0; i < left; ++i) counts[places[i]] = tried[i];
  }
}

}  // namespace

void draw_samples(std::string_view noise, std::uint64_t seed, const Source& locations,
                  const Source& scales, Range rows, double* results) {
  const bool is_normal = noise == Gaussian::name;
  const Index width = locations.columns;
  for_patches(rows, width, [&](const Patch& patch) {
    PatchBuffer<double> values;
    draw_uniforms(key_of(seed, patch, width), patch.padded_size(), values.data());
    is_normal ? make_normal(values.data(), patch.padded_size())
              : patch.map(values, laplace_quantile, values);
    PatchBuffer<double> centres;
    PatchBuffer<double> widths;
    patch.map_into(
        results, width, [](Doubles centre, Doubles scale, Doubles x) { return centre + scale * x; },
        patch.items(locations, centres), patch.items(scales, widths), values.data());
  });
}

void draw_counts(std::uint64_t seed, const Source& log_rates, Range rows, std::int64_t* results) {
  for_patches(rows, log_rates.columns, [&](const Patch& patch) {
    const std::uint64_t key = key_of(seed, patch, log_rates.columns);
    PatchBuffer<double> logs;
    PatchBuffer<double> values;
    draw_uniforms(draw(key, 0), patch.padded_size(), values.data());
    patch.read(log_rates, logs);
    patch.map(values, poisson_quantile, logs, values);
    draw_large_counts(draw(key, 1), patch.size(), logs, values);
    PatchBuffer<std::int64_t> counts;
    Patch::convert(values.data(), patch.size(), counts.data());
    patch.write(counts, results, log_rates.columns);
  });
}

}  // namespace fusemlp
