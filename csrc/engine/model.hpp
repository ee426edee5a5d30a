// A model's description, its scaling, and what the engine knows about its weights.
#pragma once

#include <atomic>
#include <memory>

#include "base/source.hpp"
#include "kernels/instruction_set.hpp"
#include "layers/stage.hpp"
#include "parallel/team.hpp"

namespace fusemlp {

// The stages of a model, and its flat array of `size` parameters.
struct ModelSpec {
  Index inputs = 0;
  std::vector<StageSpec> stages;
  // Python owns this array.
  void* parameters = nullptr;
  Index size = 0;
  bool is_double = false;
  Index tensors = 0;
  // Between the first stage and the last, each row of a batch has a row for each of these terms.
  TaylorTable taylor;

  [[nodiscard]] Index outputs() const { return stages.back().width; }
  [[nodiscard]] Index item_bytes() const { return is_double ? kBytes<double> : kBytes<float>; }
  [[nodiscard]] Index bytes() const { return size * item_bytes(); }

  // The bytes of the weights that were rounded for serving, which are not among the parameters.
  [[nodiscard]] Index quantized_bytes() const {
    Index total = 0;
    for (const StageSpec& stage : stages) total += stage.quantized ? stage.quantized->bytes() : 0;
    return total;
  }
};

// Converts between the user's units and the network's. Each list is empty or has a number for each
// column. Those of the inputs are padded by one vector.
struct Scaling {
  std::vector<double> input_shift;
  std::vector<double> input_factor;
  std::vector<double> output_shift;  // a linear output z is given as z * factor + shift
  std::vector<double> output_factor;

  // Returns a view that scales the inputs as they are read. The caller has scaled sparse rows
  // already.
  [[nodiscard]] Source applied_to(Source inputs) const {
    if (!input_shift.empty() && !inputs.is_sparse()) {
      inputs.shift = input_shift.data();
      inputs.factor = input_factor.data();
    }
    return inputs;
  }
};

// Calls body(part) on several threads, for parts of a flat array that are whole cache lines.
template <class Body>
void for_parts_of_array(Index items, Index item_bytes, const Threads& threads, const Body& body) {
  const Index cycles = items * item_bytes / kCacheLine * machine::kFarLine;
  run_team(threads.for_work(cycles, 4 * machine::kCallCyclesPerThread), threads,
           [&](Worker& worker) { body(worker.part_of({0, items}, kCacheLine / item_bytes)); });
}

// A model as all its evaluators and trainers share it. It alone keeps track of whether the weights
// are finite, which matters because a kernel that skips zeros would hide a NaN: zero times NaN is
// NaN, but the kernel never forms that product.
class Model {
 public:
  explicit Model(ModelSpec spec) : spec(std::move(spec)) {}

  // Whoever may have written a NaN or an infinity to the weights calls this afterwards.
  void note_change() { ++version_; }

  // Counts the views of the weights that the user holds, through which they may change unannounced.
  void count_views(Index more) {
    views_ += more;
    note_change();
  }
  [[nodiscard]] bool has_views() const { return views_ > 0; }

  // Scans the weights, unless they were finite at the last scan and no change has been noted since.
  // While the user holds a view, a scan answers at most `most_reuses` later calls.
  bool has_finite_weights(Index most_reuses) {
    const Index version = version_;
    if (finite_version_ == version && (!has_views() || reuses_++ < most_reuses)) return true;
    const bool finite = scan(spec.parameters, spec.size);
    finite_version_ = finite ? version : -1;
    reuses_ = 0;
    return finite;
  }

  // An optimizer's slots may come from a file, so a trainer has them scanned when they are new.
  bool has_finite_slots(const void* slots, Index items) {
    if (slots != finite_slots_ && scan(slots, items)) finite_slots_ = slots;
    return slots == finite_slots_;
  }

  const ModelSpec spec;
  std::atomic<Threads> threads;
  // The caller's lock guards this. It is replaced whole, and each call holds on to the one it uses.
  std::shared_ptr<const Scaling> scaling = std::make_shared<Scaling>();

 private:
  [[nodiscard]] bool scan(const void* flat, Index items) const {
    return spec.is_double ? all_finite(static_cast<const double*>(flat), items)
                          : all_finite(static_cast<const float*>(flat), items);
  }

  std::atomic<const void*> finite_slots_ = nullptr;
  std::atomic<Index> views_ = 0;
  std::atomic<Index> version_ = 0;
  std::atomic<Index> finite_version_ = -1;
  std::atomic<Index> reuses_ = 0;
};

}  // namespace fusemlp
