// Log-densities, samples and moments of the predicted distributions, read from the caller's own
// arrays of float32 or float64.
//
// Each function works on a range of rows, and cuts it into tiles. If ranges start at multiples of
// patch_rows(), the results do not depend on how the rows were divided.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/source.hpp"

namespace fusemlp {

// A tile has at most this many items, so that the buffers of a mixture stay in L1.
constexpr Index kPatchItems = 512;

constexpr Index patch_rows(Index width) { return std::max<Index>(1, kPatchItems / width); }

// Each row's targets have the density exp(-cost - log_normalizer) / scale, where the cost is that
// of (target - location) / scale.
struct Density {
  std::string_view cost;
  double setting = 0;
  double log_normalizer = 0;
  // The targets must lie between these.
  double least = 0;
  double most = 0;
  // In a mixture, each row has one component after another.
  Source locations;
  // Without scales, the cost is that of the location and the target.
  Source scales;
  // Only a mixture has logits, one for each component.
  Source logits;
};

// Sets each row's joint log-density, and returns whether every target was within its bounds. It
// returns false for a cost that has no density.
bool log_densities(const Density& density, const Source& targets, Range rows, double* results);

// Fills rows with location + scale * noise, going round the parameters' rows as often as that
// takes. The noise is "gaussian" or "laplace".
void draw_samples(std::string_view noise, std::uint64_t seed, const Source& locations,
                  const Source& scales, Range rows, double* results);

// Does the same with Poisson counts. It leaves -1 where a rate is NaN or above 1e15.
void draw_counts(std::uint64_t seed, const Source& log_rates, Range rows, std::int64_t* results);

// Sets the results to location + scale * factor.
template <class T>
void shift_locations(const Source& locations, const Source& scales, double factor, Range rows,
                     T* results);

// Sets the results to the means of Bernoulli distributions, or to their standard deviations.
template <class T>
void bernoulli_moments(const Source& logits, bool is_deviation, Range rows, T* results);

}  // namespace fusemlp
