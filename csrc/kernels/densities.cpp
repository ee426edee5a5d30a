#include "kernels/densities.hpp"

#include "kernels/costs.hpp"
#include "kernels/patches.hpp"

namespace fusemlp {
namespace {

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

}  // namespace fusemlp
