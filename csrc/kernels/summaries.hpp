// Moments and quantiles of the predicted distributions, for a range of rows as in patches.hpp.
#pragma once

#include "base/source.hpp"

namespace fusemlp {

// Sets the results to location + scale * factor.
template <class T>
void shift_locations(const Source& locations, const Source& scales, double factor, Range rows,
                     T* results);

// Sets the results to the means of Bernoulli distributions, or to their standard deviations.
template <class T>
void bernoulli_moments(const Source& logits, bool is_deviation, Range rows, T* results);

// Each output has a mixture of normal distributions. A row of the locations and of the scales has
// one component after another, and a row of the weights sums to 1.
struct NormalMixture {
  Source weights;
  Source locations;
  Source scales;
};

// Sets the results to the quantiles at `level`, whose standard normal quantile is `score`.
void mixture_quantiles(const NormalMixture& mixture, double level, double score, Range rows,
                       double* results);

}  // namespace fusemlp
