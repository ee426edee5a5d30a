// Copies each tile of the arguments into packed buffers, so that every lane is busy at any width.
#include "kernels/distributions.hpp"

#include <bit>
#include <functional>

#include "base/random.hpp"
#include "kernels/costs.hpp"

namespace fusemlp {
namespace {

// Buffers are filled to a multiple of this many items, which is whole vectors of any type.
constexpr Index kPatchGrain = 16;

template <class T>
struct alignas(machine::kCacheLine) PatchBuffer : std::array<T, kPatchItems> {};

// A tile of a matrix: either whole rows, or a part of one row.
struct Patch {
  Range rows;
  Range columns;

  [[nodiscard]] Index size() const { return rows.size() * columns.size(); }
  [[nodiscard]] Index padded_size() const { return ceil_div(size(), kPatchGrain) * kPatchGrain; }

  // Packs the tile that lies `offset` columns further right, and pads it with ones. Rows past the
  // source's last start again from its first.
  template <class T>
  void read(const Source& source, PatchBuffer<T>& buffer, Index offset = 0) const {
    source.element == Element::kFloat32 ? read_as<float>(source, buffer.data(), offset)
                                        : read_as<double>(source, buffer.data(), offset);
    std::fill(buffer.data() + size(), buffer.data() + padded_size(), T{1});
  }

  template <class From, class T>
  void read_as(const Source& source, T* to, Index offset) const {
    const Index width = columns.size();
    const Index down = source.row_step;
    const Index across = source.column_step;
    const From* first = static_cast<const From*>(source.data) + (columns.begin + offset) * across;
    for (Index left = rows.size(), row = rows.begin % source.rows; left > 0; row = 0) {
      const Index count = std::min(left, source.rows - row);
      const From* from = first + row * down;
      if (across == 1 && down == width) {
        convert(from, count * width, to);
      } else if (across == 1 && width >= 8) {
        for (Index i = 0; i < count; ++i) convert(from + i * down, width, to + i * width);
      } else {
        for (Index j = 0; j < width; ++j) {
          for (Index i = 0; i < count; ++i)
            to[i * width + j] = static_cast<T>(from[i * down + j * across]);
        }
      }
      to += count * width;
      left -= count;
    }
  }

  // Copies in runs of 8, of which the last overlaps the one before, so no scalar loop ends a row.
  template <class From, class T>
  [[gnu::always_inline]] static void convert(const From* from, Index count, T* to) {
    if (count < 8) {
      for (Index i = 0; i < count; ++i) to[i] = static_cast<T>(from[i]);
      return;
    }
    for (Index next = 0; next < count; next += 8) {
      const Index at = std::min(next, count - 8);
#pragma omp simd
      for (Index i = 0; i < 8; ++i) to[at + i] = static_cast<T>(from[at + i]);
    }
  }

  // Copies a buffer to the tile's place in a packed matrix of that width.
  template <class T>
  void write(const PatchBuffer<T>& buffer, T* matrix, Index width) const {
    std::copy_n(buffer.data(), size(), matrix + rows.begin * width + columns.begin);
  }

  // Sets each vector of `to` to function(that vector of each buffer).
  template <class T, class Function, class... Buffers>
  [[gnu::flatten]] void map(PatchBuffer<T>& to, const Function& function,
                            const Buffers&... buffers) const {
    for (Index at = 0, end = padded_size(); at < end; at += kLanes<T>)
      store(to.data() + at, function(load(buffers.data() + at)...));
  }

  // Subtracts the sum of each row of `terms` from that row's total.
  void subtract_rows(const PatchBuffer<double>& terms, PatchBuffer<double>& totals) const {
    const Index width = columns.size();
    const Index count = rows.size();
    if (width == 1) return map(totals, std::minus(), totals, terms);
    const Index whole = width / kLanes<double> * kLanes<double>;
    for (Index i = 0; whole > 0 && i < count; ++i) {
      Vec<double> sum(0);
      for (Index j = 0; j < whole; j += kLanes<double>) sum += load(terms.data() + i * width + j);
      totals[i] -= reduce_add(sum);
    }
    for (Index j = whole; j < width; ++j) {
      for (Index i = 0; i < count; ++i) totals[i] -= terms[i * width + j];
    }
  }
};

// Calls body(rows) for each row of tiles.
template <class Body>
void for_row_blocks(Range rows, Index width, const Body& body) {
  const Index size = patch_rows(width);
  for (Index row = rows.begin; row < rows.end; row += size) body(rows.block(row, size));
}

template <class Body>
void for_patches_of(Range rows, Index width, const Body& body) {
  for (Index column = 0; column < width; column += kPatchItems)
    body(Patch{rows, Range{0, width}.block(column, kPatchItems)});
}

// Fills a packed matrix by calling fill(tile, buffer) for each tile.
template <class T, class Fill>
void fill_patches(Range rows, Index width, T* results, const Fill& fill) {
  for_row_blocks(rows, width, [&](Range block) {
    for_patches_of(block, width, [&](const Patch& patch) {
      PatchBuffer<T> values;
      fill(patch, values);
      patch.write(values, results, width);
    });
  });
}

using Doubles = Vec<double>;

// Returns log(exp(a) + exp(b)).
Doubles log_add_exp(Doubles a, Doubles b) {
  const Doubles gap = select(a == b, Doubles(0), -abs(a - b));
  return max(a, b) + Softplus::apply(gap).value;
}

// Sets the logarithms of a tile of scales, in the precision that the scales have.
void read_log_scales(const Patch& patch, const Source& scales, Index offset,
                     PatchBuffer<double>& values, PatchBuffer<double>& logs) {
  const auto logarithm = [](auto x) { return log(x); };
  if (scales.element != Element::kFloat32) {
    patch.read(scales, values, offset);
    return patch.map(logs, logarithm, values);
  }
  PatchBuffer<float> narrow;
  patch.read(scales, narrow, offset);
  Patch::convert(narrow.data(), patch.padded_size(), values.data());
  patch.map(narrow, logarithm, narrow);
  Patch::convert(narrow.data(), patch.padded_size(), logs.data());
}

// Subtracts the costs of a tile of targets under one component from their rows' totals, and returns
// whether the targets were within bounds.
template <class Cost>
bool subtract_costs(const Density& density, const Source& targets, const Patch& patch,
                    Index component, PatchBuffer<double>& totals) {
  const Index offset = component * targets.columns;
  const auto cost = [setting = Doubles(density.setting)](Doubles z, Doubles y) {
    return Cost::of(z, y, setting, std::span<const double>()).value;
  };
  PatchBuffer<double> given;
  PatchBuffer<double> terms;
  patch.read(targets, given);
  patch.read(density.locations, terms, offset);
  Doubles::batch_bool_type inside(true);
  for (Index at = 0; component == 0 && at < patch.size(); at += kLanes<double>) {
    const Doubles y = load(given.data() + at);
    inside = inside & (y >= density.least) & (y <= density.most);
  }
  if (std::is_same_v<Cost, Bernoulli> && density.locations.element == Element::kFloat32) {
    // The cost is linear in the target. Its value at the likelier outcome is never large, so that
    // needs no more precision than the logits have.
    const auto likelier = []<class V>(V z) { return select(z < 0, V(0), V(1)); };
    PatchBuffer<float> narrow;
    PatchBuffer<double> least;
    Patch::convert(terms.data(), patch.padded_size(), narrow.data());
    patch.map(
        narrow,
        [&](Vec<float> z) {
          return Bernoulli::of(z, likelier(z), z, std::span<const float>()).value;
        },
        narrow);
    Patch::convert(narrow.data(), patch.padded_size(), least.data());
    patch.map(
        terms, [&](Doubles z, Doubles y, Doubles base) { return fma(z, likelier(z) - y, base); },
        terms, given, least);
  } else if (density.scales.data == nullptr) {
    patch.map(terms, cost, terms, given);
  } else {
    PatchBuffer<double> scales;
    PatchBuffer<double> logs;
    read_log_scales(patch, density.scales, offset, scales, logs);
    const auto scaled_cost = [&](Doubles z, Doubles y, Doubles scale, Doubles log_scale) {
      return cost((z - y) / scale, Doubles(0)) + log_scale;
    };
    patch.map(terms, scaled_cost, terms, given, scales, logs);
  }
  patch.subtract_rows(terms, totals);
  return all(inside);
}

// Returns the function that adds up the cost of that name.
template <class... Listed>
auto cost_subtractor(std::string_view name) {
  decltype(&subtract_costs<Gaussian>) found = nullptr;
  ((found = name == Listed::name ? &subtract_costs<Listed> : found), ...);
  return found;
}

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

// Replaces each factor with location + scale * factor.
template <class T>
void locate(const Patch& patch, const Source& locations, const Source& scales,
            PatchBuffer<T>& factors) {
  PatchBuffer<T> centres;
  PatchBuffer<T> widths;
  patch.read(locations, centres);
  patch.read(scales, widths);
  const auto place = [](auto centre, auto width, auto factor) { return centre + width * factor; };
  patch.map(factors, place, centres, widths, factors);
}

}  // namespace

bool log_densities(const Density& density, const Source& targets, Range rows, double* results) {
  const auto subtract = cost_subtractor<Gaussian, Laplace, Huber, Bernoulli, Poisson>(density.cost);
  const Index width = targets.columns;
  if (subtract == nullptr) return false;
  bool inside = true;
  const auto component = [&](Index which, const Patch& column, PatchBuffer<double>& totals) {
    std::fill_n(totals.data(), column.padded_size(),
                -density.log_normalizer * static_cast<double>(width));
    for_patches_of(column.rows, width, [&](const Patch& patch) {
      if (!subtract(density, targets, patch, which, totals)) inside = false;
    });
  };
  for_row_blocks(rows, width, [&](Range block) {
    const Patch column{block, {0, 1}};
    PatchBuffer<double> totals;
    component(0, column, totals);
    if (density.logits.data != nullptr) {
      PatchBuffer<double> log_total_weight;
      PatchBuffer<double> logits;
      PatchBuffer<double> part;
      column.read(density.logits, log_total_weight);
      column.map(totals, std::plus(), totals, log_total_weight);
      for (Index which = 1; which < density.logits.columns; ++which) {
        component(which, column, part);
        column.read(density.logits, logits, which);
        column.map(part, std::plus(), part, logits);
        column.map(totals, log_add_exp, totals, part);
        column.map(log_total_weight, log_add_exp, log_total_weight, logits);
      }
      column.map(totals, std::minus(), totals, log_total_weight);
    }
    column.write(totals, results, 1);
  });
  return inside;
}

void draw_samples(std::string_view noise, std::uint64_t seed, const Source& locations,
                  const Source& scales, Range rows, double* results) {
  const bool is_normal = noise == Gaussian::name;
  const Index width = locations.columns;
  const auto fill = [&](const Patch& patch, PatchBuffer<double>& values) {
    draw_uniforms(key_of(seed, patch, width), patch.padded_size(), values.data());
    is_normal ? make_normal(values.data(), patch.padded_size())
              : patch.map(values, laplace_quantile, values);
    locate(patch, locations, scales, values);
  };
  fill_patches(rows, width, results, fill);
}

void draw_counts(std::uint64_t seed, const Source& log_rates, Range rows, std::int64_t* results) {
  const auto fill = [&](const Patch& patch, PatchBuffer<std::int64_t>& counts) {
    const std::uint64_t key = key_of(seed, patch, log_rates.columns);
    PatchBuffer<double> logs;
    PatchBuffer<double> values;
    draw_uniforms(draw(key, 0), patch.padded_size(), values.data());
    patch.read(log_rates, logs);
    patch.map(values, poisson_quantile, logs, values);
    draw_large_counts(draw(key, 1), patch.size(), logs, values);
    Patch::convert(values.data(), patch.size(), counts.data());
  };
  fill_patches(rows, log_rates.columns, results, fill);
}

template <class T>
void shift_locations(const Source& locations, const Source& scales, double factor, Range rows,
                     T* results) {
  const auto fill = [&](const Patch& patch, PatchBuffer<T>& values) {
    patch.map(values, [&] { return splat<Vec<T>>(factor); });
    locate(patch, locations, scales, values);
  };
  fill_patches(rows, locations.columns, results, fill);
}

template <class T>
void bernoulli_moments(const Source& logits, bool is_deviation, Range rows, T* results) {
  const auto mean = [](Vec<T> z) { return logistic(z); };
  const auto deviation = [](Vec<T> z) {
    const Vec<T> root_odds = bounded_exp(abs(z) * T{-0.5});
    return root_odds / fma(root_odds, root_odds, Vec<T>(1));
  };
  const auto fill = [&](const Patch& patch, PatchBuffer<T>& values) {
    patch.read(logits, values);
    is_deviation ? patch.map(values, deviation, values) : patch.map(values, mean, values);
  };
  fill_patches(rows, logits.columns, results, fill);
}

template void shift_locations(const Source&, const Source&, double, Range, float*);
template void shift_locations(const Source&, const Source&, double, Range, double*);
template void bernoulli_moments(const Source&, bool, Range, float*);
template void bernoulli_moments(const Source&, bool, Range, double*);

}  // namespace fusemlp
