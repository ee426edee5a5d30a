// A team shares out blocks of rows or, if the rows are few, the members. Each mean is summed in the
// members' order either way, so its bits do not depend on the threads.
#include "engine/ensemble.hpp"

#include <exception>

namespace fusemlp {

// The work of one call of Ensemble::run.
class Ensemble::Call {
 public:
  Call(const Ensemble& ensemble, std::span<const Input> inputs)
      : ensemble_(ensemble),
        inputs_(inputs),
        rows_(inputs[0].rows.rows),
        count_(std::ssize(inputs)),
        size_(rows_ * ensemble.width()),
        threads_(ensemble.members_[0].evaluator->model.threads) {}

  bool run(bool averages, double* result) {
    const Index bytes = ensemble_.weight_bytes_;
    const Index fetching = bytes > machine::kBeyondL2 ? bytes / kCacheLine * machine::kFarLine : 0;
    const Index team = threads_.for_work((rows_ + 2) * ensemble_.row_cycles_ + fetching,
                                         machine::kCallCyclesPerThread);
    if (team == 1 || rows_ >= team * kLeastBlockRows) {
      share_rows(team, averages, result);
    } else if (averages) {
      std::vector<double> values(count_ * size_);
      share_members(team, values.data());
      ensemble_.mean_of(values.data(), size_, result);
    } else {
      share_members(team, result);
    }
    return finite_;
  }

 private:
  // A thread reads every member's weights for each block, which this many rows make up for.
  static constexpr Index kLeastBlockRows = 48;
  static constexpr Index kMostBlockRows = 8 * kLeastBlockRows;

  void share_rows(Index team, bool averages, double* result) {
    const Index fitting = machine::kL2Share / kBytes<double> / ensemble_.widest_ / kLeastBlockRows;
    const Index most = std::clamp(fitting * kLeastBlockRows, 2 * kLeastBlockRows, kMostBlockRows);
    const Index size = ceil_div(rows_, team * ceil_div(rows_, team * most));
    const Index width = ensemble_.width();
    share_tasks(team, ceil_div(rows_, size), size, [&](Index block, void* scratch) {
      const Range rows = Range{0, rows_}.block(block * size, size);
      double* const to = result + rows.begin * width;
      if (averages) std::fill_n(to, rows.size() * width, 0.0);
      for (Index index = 0; index < count_; ++index) {
        const double weight = ensemble_.members_[index].weight;
        evaluate(index, rows, scratch, true);
        if (!averages) {
          copy(index, rows.size(), scratch, to + index * size_);
        } else if (weight > 0) {
          convert(index, rows.size(), scratch, [=](Index at, double x) { to[at] += weight * x; });
        }
      }
    });
  }

  // If the members would leave half of the threads idle, each in turn gets a team of its own.
  void share_members(Index team, double* values) {
    const auto run_member = [&](Index index, void* scratch, bool is_alone) {
      evaluate(index, {0, rows_}, scratch, is_alone);
      copy(index, rows_, scratch, values + index * size_);
    };
    if (2 * count_ > team) {
      return share_tasks(std::min(team, count_), count_, rows_,
                         [&](Index index, void* scratch) { run_member(index, scratch, true); });
    }
    const auto scratch = scratch_for(rows_);
    for (Index index = 0; index < count_; ++index) run_member(index, scratch.get(), false);
  }

  // Calls body(task, scratch) for each task, with room for one member's values for that many rows.
  // Each thread starts with the task of its own number, so a repeated call finds warm caches.
  template <class Body>
  void share_tasks(Index team, Index tasks, Index rows, const Body& body) const {
    std::atomic<Index> next = 0;
    std::atomic<bool> has_failed = false;
    std::exception_ptr failure;
    run_team(team, threads_, [&](Worker& worker) {
      try {
        const auto scratch = scratch_for(rows);
        for (Index task = worker.index; task < tasks; task = worker.size + next++) {
          body(task, scratch.get());
        }
      } catch (...) {  // An evaluator allocates its buffers on first use.
        if (!has_failed.exchange(true)) failure = std::current_exception();
      }
    });
    if (failure) std::rethrow_exception(failure);
  }

  // NOLINTBEGIN(modernize-avoid-c-arrays): a vector would zero its items
  [[nodiscard]] std::unique_ptr<std::byte[]> scratch_for(Index rows) const {
    return std::unique_ptr<std::byte[]>(new std::byte[rows * ensemble_.widest_ * kBytes<double>]);
  }
  // NOLINTEND(modernize-avoid-c-arrays)

  void evaluate(Index index, Range rows, void* scratch, bool is_alone) {
    Evaluator& evaluator = *ensemble_.members_[index].evaluator;
    const Source source = inputs_[index].scaling->applied_to(inputs_[index].rows.block(rows));
    const std::span<void* const> results(&scratch, 1);
    if (!(is_alone ? evaluator.run_alone(source, results) : evaluator.run(source, {}, results))) {
      finite_ = false;
    }
  }

  // Calls take(place, value) for each of a member's values, in the user's units.
  template <class Take>
  void convert(Index index, Index rows, const void* scratch, const Take& take) const {
    const Member& member = ensemble_.members_[index];
    const Scaling& scaling = *inputs_[index].scaling;
    const bool is_scaled = !scaling.output_shift.empty();
    const Index stride = member.evaluator->widths[0];
    const auto from_items = [&](const auto* from) {
      for (Index row = 0, at = 0; row < rows; ++row, from += stride) {
        for (const Index j : member.columns) {
          const double x = from[j];
          take(at++, is_scaled ? x * scaling.output_factor[j] + scaling.output_shift[j] : x);
        }
      }
    };
    member.evaluator->model.spec.is_double ? from_items(static_cast<const double*>(scratch))
                                           : from_items(static_cast<const float*>(scratch));
  }

  void copy(Index index, Index rows, const void* scratch, double* to) const {
    convert(index, rows, scratch, [=](Index at, double x) { to[at] = x; });
  }

  const Ensemble& ensemble_;
  std::span<const Input> inputs_;
  Index rows_;
  Index count_;
  // This counts one member's values for all the rows.
  Index size_;
  Threads threads_;
  std::atomic<bool> finite_ = true;
};

Ensemble::Ensemble(std::vector<Member> members) : members_(std::move(members)) {
  if (members_.empty()) throw std::invalid_argument("An ensemble needs a member.");
  for (const Member& member : members_) {
    const Evaluator& evaluator = *member.evaluator;
    const ModelSpec& model = evaluator.model.spec;
    const auto is_column = [&](Index j) { return 0 <= j && j < evaluator.widths[0]; };
    if (evaluator.target_width > 0 || evaluator.widths != std::vector{model.outputs()} ||
        model.inputs != members_[0].evaluator->model.spec.inputs ||
        std::ssize(member.columns) != width() || !std::ranges::all_of(member.columns, is_column)) {
      throw std::invalid_argument("The members of an ensemble do not fit together.");
    }
    weight_bytes_ += model.bytes() + model.quantized_bytes();
    row_cycles_ += evaluator.row_cycles();
    widest_ = std::max(widest_, model.outputs());
  }
}

bool Ensemble::run(std::span<const Input> inputs, bool averages, double* result) const {
  return Call(*this, inputs).run(averages, result);
}

void Ensemble::mean_of(const double* values, Index count, double* result) const {
  run_team(1, Threads{}, [&](Worker&) {  // A team flushes subnormals, as it does in share_rows.
    std::fill_n(result, count, 0.0);
    const double* own = values;
    for (const Member& member : members_) {
      const double weight = member.weight;
      for (Index at = 0; weight > 0 && at < count; ++at) result[at] += weight * own[at];
      own += count;
    }
  });
}

}  // namespace fusemlp
