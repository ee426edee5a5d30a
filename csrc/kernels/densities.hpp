// Log-densities of the predicted distributions, for a range of rows as in patches.hpp.
#pragma once

#include <string_view>

#include "base/source.hpp"

namespace fusemlp {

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

}  // namespace fusemlp
