// A Trainer as Python sees it, and the blending of two models' weights.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>

#include "bindings/gil.hpp"
#include "bindings/specs.hpp"

namespace fusemlp {

// Moves a model's parameters a share of the way to finite `goals`. With a share of 1 it copies
// their bits, and otherwise the parameters must be finite too.
inline void move_towards(Model& model, py::handle goals, double share) {
  const ModelSpec& spec = model.spec;
  const void* given = constants_of(spec, goals, spec.size);
  const auto move = [&]<class T>(T* items) {
    for_parts_of_array(spec.size, kBytes<T>, model.threads, [&](Range part) {
      const T* from = static_cast<const T*>(given) + part.begin;
      if (share < 1) return blend(items + part.begin, from, part.size(), static_cast<T>(share));
      std::memmove(items + part.begin, from, part.size() * sizeof(T));
    });
  };
  spec.is_double ? move(static_cast<double*>(spec.parameters))
                 : move(static_cast<float*>(spec.parameters));
}

// Converts Python's arguments for a Trainer, keeps them alive, and releases the GIL while it works.
class PythonTrainer {
 public:
  PythonTrainer(Model& model, py::handle spec)
      : model_(model.spec), parameters_(spec.attr("parameters")) {
    const py::object cost = spec.attr("cost");
    add_supports(cost);
    trainer_ = Trainer::make(
        model, {cost_from(cost), field<Index>(spec, "rows"), field<bool>(spec, "takes_sparse"),
                field<bool>(spec, "gives_input_gradient"), list_of<Index>(spec.attr("frozen")),
                numbers_of(model_, parameters_, model_.size), field<bool>(spec, "updates_sparsely"),
                field<bool>(spec, "rounds"), list_of<double>(spec.attr("rate_factors"))});
  }

  // Sets what the steps do with their gradients. None releases the arrays of the last optimization.
  void configure(const py::object& optimization) {
    const BusyGuard guard(*this);
    trainer_->configure(optimization.is_none() ? Optimization{}
                                               : optimization_from(*trainer_, optimization));
    optimization_ = optimization;
  }

  py::tuple run(py::handle inputs, py::handle targets, py::handle weights, py::handle order,
                const py::array& bounds, py::handle settings, py::handle reports, py::handle totals,
                double seconds, bool is_guarded) {
    const Index steps = bounds.size() - 1;
    const auto scaling = trainer_->model.scaling;
    Batches batches{.inputs = scaling->applied_to(input_source(inputs)),
                    .targets = source_of(model_, targets, spec().cost.target_width),
                    .bounds = items_of<const std::int64_t>(bounds, 2),
                    .settings = settings_of(settings, steps),
                    .steps = steps,
                    .reports = reinterpret_cast<StepReport*>(items_of<double>(reports, 2 * steps)),
                    .totals = reinterpret_cast<Totals*>(items_of<double>(totals, 2)),
                    .seconds = seconds,
                    .is_guarded = is_guarded};
    const Index rows = batches.inputs.rows;
    const Index end = batches.bounds[steps];
    batches.weights = constants_of(model_, weights, rows);
    batches.order = items_of<const std::int64_t>(order, end);
    bool fits = batches.targets.rows == rows && batches.bounds[0] >= 0;
    for (Index step = 0; step < steps; ++step) {
      const Index batch = batches.bounds[step + 1] - batches.bounds[step];
      fits = fits && batch >= 0 && batch <= spec().rows;
    }
    require(fits && (batches.order != nullptr || end <= rows),
            "An array changed its size while it was in use.");
    const auto [done, outcome] =
        call(NoGil::kLeastMultiplyAdds, [&] { return trainer_->run(batches); });
    return py::make_tuple(done, static_cast<int>(outcome));
  }

  // The fast path of a single step. It returns the mean cost, or None, with nothing changed, if
  // Python must check the batch or handle a failure.
  py::object try_step(py::handle inputs, py::handle given_targets, py::handle given_settings) {
    const auto source = dense_source(inputs, model_.inputs);
    if (!source || spec().takes_sparse || !suits_batch(source->rows)) return py::none();
    const py::object targets = checked_targets(given_targets, source->rows);
    if (!targets) return py::none();
    StepSettings settings = *settings_of(given_settings, 1);
    settings.gradient_scale = 1 / static_cast<double>(source->rows);
    const std::array<std::int64_t, 2> bounds{0, source->rows};
    const Index width = spec().cost.target_width;
    Totals totals{};
    const auto scaling = trainer_->model.scaling;
    const Batches batches{.inputs = scaling->applied_to(*source),
                          .targets = {py::reinterpret_borrow<py::array>(targets).data(),
                                      source->rows, width, Element::kFloat64, width},
                          .bounds = bounds.data(),
                          .settings = &settings,
                          .steps = 1,
                          .totals = &totals,
                          .is_guarded = true};
    const Index work =
        spec().cost.is_external() ? NoGil::kLeastMultiplyAdds : source->rows * model_.size;
    if (call(work, [&] { return trainer_->run(batches).second; }) != Outcome::kFine)
      return py::none();
    return py::float_(totals.cost / totals.weight);
  }

  // forward() and backward() return the outcome, and the array that they computed.
  py::tuple forward(py::handle inputs, Index first_row, double dropout_factor) {
    const auto scaling = trainer_->model.scaling;
    const Source source = scaling->applied_to(input_source(inputs));
    require(source.rows <= spec().rows && spec().cost.is_external(),
            "The trainer does not fit this batch.");
    py::array outputs = new_matrix(dtype_of(model_), source.rows, trainer_->outputs());
    void* items = outputs.mutable_data();
    const Outcome outcome = call(source.rows * model_.size, [&] {
      return trainer_->forward(source, first_row, dropout_factor, items);
    });
    // The inputs are kept alive, since backward() reads sparse rows in place.
    last_inputs_ = py::reinterpret_borrow<py::object>(inputs);
    return py::make_tuple(static_cast<int>(outcome), outputs);
  }

  py::tuple backward(py::handle output_gradient, bool adds) {
    const Source source = source_of(model_, output_gradient, trainer_->outputs());
    py::object result = py::none();
    if (spec().gives_input_gradient)
      result = new_matrix(dtype_of(model_), source.rows, model_.inputs);
    void* items = numbers_of(model_, result, 0);
    const Outcome outcome =
        call(source.rows * model_.size, [&] { return trainer_->backward(source, adds, items); });
    return py::make_tuple(static_cast<int>(outcome), result);
  }

  // Takes a list of (trainer, settings), clips their stored gradients by their joint norm, and
  // applies them. If it `is_guarded`, it applies all of them or none. A gradient or a weight that
  // is not finite beforehand counts as bad input.
  static int update_together(const py::list& pairs, double clip_norm, bool is_guarded) {
    struct Update {
      PythonTrainer& owner;
      StepSettings settings;
      double norm = 0;
      double safe_norm = 0;
    };
    std::vector<Update> updates;
    updates.reserve(pairs.size());
    double joint_norm = 0;
    for (const py::handle given : pairs) {
      const auto pair = given.cast<py::tuple>();
      Update x{pair[0].cast<PythonTrainer&>(), *settings_of(pair[1], 1)};
      std::tie(x.norm, x.safe_norm) = x.owner.call(
          x.owner.model_.size, [&] { return x.owner.trainer_->measure_gradient(x.settings); });
      joint_norm = std::hypot(joint_norm, x.norm);
      updates.push_back(x);
    }
    if (!std::isfinite(joint_norm)) return static_cast<int>(Outcome::kBadInput);
    const double factor = clip_factor(joint_norm, clip_norm);
    const auto is_risky = [factor](const Update& x) { return x.norm * factor > x.safe_norm; };
    if (is_guarded && std::ranges::any_of(updates, is_risky))
      return static_cast<int>(Outcome::kRisky);
    for (const Update& x : updates) {
      const Outcome outcome = x.owner.call(x.owner.model_.size, [&] {
        return x.owner.trainer_->update(x.settings, factor, is_guarded);
      });
      if (outcome != Outcome::kFine) return static_cast<int>(outcome);
    }
    return static_cast<int>(Outcome::kFine);
  }

  // Returns, for tests and benchmarks, how often training has changed strategy, and for each
  // strategy its team, the (halves, parts, gathers_halves) of each stage, the bytes that cross to a
  // thread in a step, whether it follows the threads' speeds, and the (stage, owner) of each part
  // of its pipeline.
  [[nodiscard]] py::tuple tuning() const {
    py::list strategies;
    for (const Strategy& strategy : trainer_->strategies()) {
      py::list plan;
      for (const Partition& x : strategy.plan.partitions)
        plan.append(py::make_tuple(x.halves, x.parts, x.gathers_halves));
      py::list parts;
      for (const PipelinePart& x : strategy.plan.pipeline.parts)
        parts.append(py::make_tuple(x.stage, x.owner));
      strategies.append(py::make_tuple(strategy.team, plan, strategy.plan.crossing_bytes,
                                       strategy.follows_speeds, parts));
    }
    return py::make_tuple(strategies, trainer_->strategy_changes());
  }

 private:
  // Refuses a second call while one is running. The GIL guards the flag.
  struct BusyGuard {
    explicit BusyGuard(PythonTrainer& owner) : is_busy(owner.is_busy_) {
      if (std::exchange(is_busy, true))
        throw std::runtime_error("This trainer is already taking a step.");
    }
    BusyGuard(const BusyGuard&) = delete;
    ~BusyGuard() { is_busy = false; }
    bool& is_busy;
  };

  template <class Work>
  std::invoke_result_t<Work> call(Index multiply_adds, const Work& work) {
    require(!optimization_.is_none(), "The trainer has not been configured.");
    const BusyGuard guard(*this);
    const NoGil no_gil(multiply_adds);
    return work();
  }

  [[nodiscard]] const TrainerSpec& spec() const { return trainer_->spec; }

  // A far smaller batch is left to Python, which may make a trainer of its size.
  [[nodiscard]] bool suits_batch(Index rows) const {
    return rows <= spec().rows && 2 * rows > spec().rows;
  }

  [[nodiscard]] Source input_source(py::handle inputs) const {
    const Source source = source_of(model_, inputs, model_.inputs);
    require(source.is_sparse() == spec().takes_sparse, "The trainer does not fit this batch.");
    return source;
  }

  static const StepSettings* settings_of(py::handle table, Index steps) {
    require(!table.is_none(), "A step needs its settings.");
    return reinterpret_cast<const StepSettings*>(
        items_of<const double>(table, steps * kBytes<StepSettings> / kBytes<double>));
  }

  // The values that a column of the targets may have.
  struct Support {
    double least;
    double most;
    bool is_whole;
  };

  // Lists the columns of a cost's heads, and then its own.
  void add_supports(py::handle cost) {
    const std::size_t end = supports_.size() + field<std::size_t>(cost, "target_width");
    for (const py::handle head : cost.attr("heads")) add_supports(head);
    const py::object support = cost.attr("support");
    const double largest =
        model_.is_double ? std::numeric_limits<double>::max() : std::numeric_limits<float>::max();
    supports_.resize(
        end, {std::max(field<double>(support, "least"), -largest),
              std::min(field<double>(support, "most"), largest), field<bool>(support, "is_whole")});
  }

  // Returns the targets as packed float64 if they all lie in the cost's support, and otherwise a
  // null object.
  [[nodiscard]] py::object checked_targets(py::handle given, Index rows) const {
    if (!is_plain_array(given)) return {};
    const auto array = py::reinterpret_borrow<py::array>(given);
    const Index width = spec().cost.target_width;
    if (array.ndim() < 1 || array.ndim() > 2 || array.shape(0) != rows ||
        array.size() != rows * width ||
        std::string_view("biuf").find(array.dtype().kind()) == std::string_view::npos) {
      return {};
    }
    auto targets = py::array_t<double, py::array::c_style | py::array::forcecast>::ensure(array);
    if (!targets) return {};
    for (const double* next = targets.data(); next < targets.data() + targets.size();) {
      for (const auto [least, most, is_whole] : supports_) {
        const double y = *next++;
        // A NaN fails both comparisons.
        const bool is_inside = y >= least && y <= most;
        if (!is_inside || (is_whole && y != static_cast<double>(static_cast<Index>(y)))) return {};
      }
    }
    return targets;
  }

  const ModelSpec& model_;
  py::object parameters_;
  py::object optimization_ = py::none();
  py::object last_inputs_;
  std::unique_ptr<Trainer> trainer_;
  std::vector<Support> supports_;  // one for each column of the targets
  bool is_busy_ = false;
};

}  // namespace fusemlp
