// What Python says of a model, and what the engine has found out about its weights.
#pragma once

#include <atomic>
#include <memory>

#include "base/source.hpp"
#include "kernels/instruction_set.hpp"
#include "layers/stage.hpp"
#include "parallel/team.hpp"

namespace fusemlp {

struct ModelSpec {
  Index inputs = 0;
  std::vector<StageSpec> stages;
  void* parameters = nullptr;  // which Python owns
  Index size = 0;
  bool is_double = false;
  Index tensors = 0;

  [[nodiscard]] Index outputs() const { return stages.back().width; }
  [[nodiscard]] Index bytes() const { return size * (is_double ? kBytes<double> : kBytes<float>); }

  [[nodiscard]] bool is_finite(const void* flat, Index items) const {
    return is_double ? all_finite(static_cast<const double*>(flat), items)
                     : all_finite(static_cast<const float*>(flat), items);
  }
};

// Between the user's units and the network's. Each list is empty or has a number for each column,
// and those of the inputs go on for a vector more.
struct Scaling {
  std::vector<double> input_shift;
  std::vector<double> input_factor;
  std::vector<double> output_shift;  // a linear output z is given as z * factor + shift
  std::vector<double> output_factor;

  // The caller has scaled sparse rows already.
  [[nodiscard]] Source of(Source inputs) const {
    if (!input_shift.empty() && !inputs.is_sparse()) {
      inputs.shift = input_shift.data();
      inputs.factor = input_factor.data();
    }
    return inputs;
  }
};

// Zero times a NaN is NaN, but a kernel that skips zeros never meets it. So zeros are skipped only
// while the weights are known to be finite. A scan finds that out, and holds until they change.
class Model {
 public:
  explicit Model(ModelSpec spec) : spec(std::move(spec)) {}

  void note_change() { ++changes_; }
  [[nodiscard]] Index changes() const { return changes_; }

  // While the user holds a view of the weights, they may change at any time.
  void count_views(Index more) {
    views_ += more;
    note_change();
  }

  // For a call that takes about `cycles`. A sparse input has no cheap way but skipping, so a call
  // that is far shorter than a scan relies on the last one, whoever holds a view.
  bool may_skip_zeros(Index cycles, bool is_sparse) {
    const Index scan_cycles = spec.bytes() / kCacheLine * machine::kFarLine;
    const Index version = changes_;
    const bool scan_is_cheap =
        scan_cycles < (is_sparse ? cycles + machine::kCyclesBetweenClocks : cycles / 2);
    if (views_ > 0 && !scan_is_cheap && !is_sparse) return false;
    if (finite_at_ == version && (views_ == 0 || !scan_is_cheap)) return true;
    const bool finite = spec.is_finite(spec.parameters, spec.size);
    finite_at_ = finite ? version : -1;
    return finite;
  }

  // A trainer that checks each weight that it writes can spare everyone a scan.
  [[nodiscard]] bool is_known_finite() const { return finite_at_ == changes_; }
  void note_finite(Index version) { finite_at_ = version; }

  const ModelSpec spec;
  std::atomic<Threads> threads;
  // The caller's lock guards this. It is replaced whole, and each call holds on to the one it uses.
  std::shared_ptr<const Scaling> scaling = std::make_shared<Scaling>();

 private:
  std::atomic<Index> views_ = 0;
  std::atomic<Index> changes_ = 0;
  std::atomic<Index> finite_at_ = -1;
};

}  // namespace fusemlp
