// Samples of the predicted distributions, for a range of rows as in patches.hpp.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/source.hpp"

namespace fusemlp {

// Fills rows with location + scale * noise, going round the parameters' rows as often as that
// takes. The noise is "gaussian" or "laplace".
void draw_samples(std::string_view noise, std::uint64_t seed, const Source& locations,
                  const Source& scales, Range rows, double* results);

// Does the same with Poisson counts. It leaves -1 where a rate is NaN or above 1e15.
void draw_counts(std::uint64_t seed, const Source& log_rates, Range rows, std::int64_t* results);

}  // namespace fusemlp
