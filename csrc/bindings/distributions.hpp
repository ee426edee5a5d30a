// The kernels of the predicted distributions, for Python. Each takes the arguments of a model's
// `set_threads` as a tuple.
#pragma once

#include "bindings/arrays.hpp"
#include "bindings/gil.hpp"
#include "kernels/densities.hpp"
#include "kernels/packed.hpp"
#include "kernels/patches.hpp"
#include "kernels/sampling.hpp"
#include "kernels/summaries.hpp"

namespace fusemlp {

inline Threads threads_from(const py::tuple& given) {
  return {given[0].cast<std::int32_t>(), given[1].cast<bool>(), given[2].cast<bool>()};
}

// These are the cycles for each item of a pass with little in it, of one with a logarithm, and of a
// search for a root.
constexpr Index kPlainItem = 1;
constexpr Index kSmoothItem = 4;
constexpr Index kSearchedItem = 64;

// Calls body(rows) on whole rows of tiles, without the GIL, on as many threads as the work pays
// for.
template <class Body>
void share_rows(Index rows, Index width, Index row_cycles, const py::tuple& given,
                const Body& body) {
  if (rows == 0) return;
  const Threads threads = threads_from(given);
  const Index blocks = ceil_div(rows, patch_rows(width));
  const Index team =
      std::min(blocks, threads.for_work(rows * row_cycles, machine::kCallCyclesPerThread));
  // Threads take a few blocks at a time, so that a slow one takes fewer.
  const Index step = std::clamp<Index>(blocks / team / 4, 1, 64) * patch_rows(width);
  std::atomic<Index> next = 0;
  const NoGil no_gil(rows * row_cycles);
  run_team(team, threads, [&](Worker& /*worker*/) {
    for (Index first = next.fetch_add(step); first < rows; first = next.fetch_add(step))
      body(Range{0, rows}.block(first, step));
  });
}

// Views a matrix of float32 or float64, if `object` is one.
inline std::optional<Source> real_matrix(py::handle object) {
  if (!is_plain_array(object)) return std::nullopt;
  const auto array = py::reinterpret_borrow<py::array>(object);
  if (array.ndim() != 2 || array.shape(1) == 0 || array.itemsize() == 1) return std::nullopt;
  return dense_source(object, array.shape(1));
}

inline Source parameter_matrix(py::handle object) {
  const auto source = real_matrix(object);
  if (!source) throw std::invalid_argument("A parameter must be a matrix of float32 or float64.");
  return *source;
}

inline Source scales_for(const Source& locations, py::handle object) {
  const Source scales = parameter_matrix(object);
  require(scales.rows == locations.rows && scales.columns == locations.columns,
          "The scales do not fit the locations.");
  return scales;
}

// Returns a column of log-densities, or None for targets that Python must convert or refuse. `form`
// holds the first five fields of a Density.
inline py::object log_density(const py::tuple& form, py::handle given, py::handle locations,
                              py::handle scales, py::handle logits, const py::tuple& threads) {
  const auto cost = form[0].cast<std::string>();
  Density density{cost,
                  form[1].cast<double>(),
                  form[2].cast<double>(),
                  form[3].cast<double>(),
                  form[4].cast<double>(),
                  parameter_matrix(locations),
                  {},
                  {}};
  const Index rows = density.locations.rows;
  if (!scales.is_none()) density.scales = scales_for(density.locations, scales);
  if (!logits.is_none()) density.logits = parameter_matrix(logits);
  require(logits.is_none() || density.logits.rows == rows, "The logits do not fit the locations.");
  const Index components = logits.is_none() ? 1 : density.logits.columns;
  const auto targets = real_matrix(given);
  if (!targets || targets->rows != rows ||
      targets->columns * components != density.locations.columns) {
    return py::none();
  }
  py::array result = new_matrix(py::dtype::of<double>(), rows, 1);
  auto* items = static_cast<double*>(result.mutable_data());
  std::atomic<bool> inside = true;
  share_rows(rows, targets->columns, density.locations.columns * kSmoothItem, threads,
             [&](Range part) {
               if (!log_densities(density, *targets, part, items)) inside = false;
             });
  if (!inside) return py::none();
  return result;
}

// Makes a matrix, and calls fill(rows, items) on its parts.
template <class T, class Fill>
py::array filled_matrix(Index rows, Index columns, Index item_cycles, const py::tuple& threads,
                        const Fill& fill) {
  py::array result = new_matrix(py::dtype::of<T>(), rows, columns);
  auto* items = static_cast<T*>(result.mutable_data());
  share_rows(rows, columns, columns * item_cycles, threads, [&](Range part) { fill(part, items); });
  return result;
}

// Does the same for a matrix of the shape and type of `model`.
template <class Fill>
py::array filled_like(const Source& model, const py::tuple& threads, const Fill& fill) {
  return model.element == Element::kFloat32
             ? filled_matrix<float>(model.rows, model.columns, kPlainItem, threads, fill)
             : filled_matrix<double>(model.rows, model.columns, kPlainItem, threads, fill);
}

inline py::array log_softmax(py::handle given, const py::tuple& threads) {
  const Source logits = parameter_matrix(given);
  const Index width = logits.columns;
  require((py::reinterpret_borrow<py::array>(given).flags() & py::array::c_style) != 0,
          "The logits must be packed.");
  return filled_like(logits, threads, [&]<class T>(Range part, T* items) {
    T* own = items + part.begin * width;
    std::copy_n(static_cast<const T*>(logits.data) + part.begin * width, part.size() * width, own);
    log_softmax_in_place(own, part.size(), width);
  });
}

inline py::array sample(const std::string& noise, std::uint64_t seed, Index rows,
                        py::handle given_locations, py::handle given_scales,
                        const py::tuple& threads) {
  const Source locations = parameter_matrix(given_locations);
  const Source scales = scales_for(locations, given_scales);
  require(locations.rows > 0 || rows == 0, "There are no rows to draw from.");
  return filled_matrix<double>(rows, locations.columns, kSmoothItem, threads,
                               [&](Range part, double* items) {
                                 draw_samples(noise, seed, locations, scales, part, items);
                               });
}

inline py::array sample_counts(std::uint64_t seed, Index rows, py::handle given,
                               const py::tuple& threads) {
  const Source log_rates = parameter_matrix(given);
  require(log_rates.rows > 0 || rows == 0, "There are no rows to draw from.");
  return filled_matrix<std::int64_t>(
      rows, log_rates.columns, kSmoothItem, threads,
      [&](Range part, std::int64_t* items) { draw_counts(seed, log_rates, part, items); });
}

inline py::array shifted(py::handle given_locations, py::handle given_scales, double factor,
                         const py::tuple& threads) {
  const Source locations = parameter_matrix(given_locations);
  const Source scales = scales_for(locations, given_scales);
  const Source& wider = scales.element == Element::kFloat64 ? scales : locations;
  return filled_like(wider, threads, [&](Range part, auto* items) {
    shift_locations(locations, scales, factor, part, items);
  });
}

inline py::array mixture_quantile(py::handle weights, py::handle locations, py::handle scales,
                                  double level, double score, const py::tuple& threads) {
  NormalMixture mixture{parameter_matrix(weights), parameter_matrix(locations), {}};
  mixture.scales = scales_for(mixture.locations, scales);
  const Index rows = mixture.locations.rows;
  const Index components = mixture.weights.columns;
  require(mixture.weights.element == Element::kFloat64 && mixture.weights.rows == rows &&
              mixture.locations.columns % components == 0,
          "The weights must be float64, and fit the locations.");
  return filled_matrix<double>(
      rows, mixture.locations.columns / components, components * kSearchedItem, threads,
      [&](Range part, double* items) { mixture_quantiles(mixture, level, score, part, items); });
}

inline py::array bernoulli_moment(py::handle given, bool is_deviation, const py::tuple& threads) {
  const Source logits = parameter_matrix(given);
  return filled_like(logits, threads, [&](Range part, auto* items) {
    bernoulli_moments(logits, is_deviation, part, items);
  });
}

}  // namespace fusemlp
