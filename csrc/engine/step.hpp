// What the threads of a team share about the training step that they are taking.
#pragma once

#include <exception>

#include "base/platform.hpp"
#include "engine/interface.hpp"
#include "engine/network.hpp"

namespace fusemlp {

// Step number `index` of one call of the trainer. The plan says how its work is divided among the
// threads, and the counters are those from before the step.
struct Step {
  const Batches& batches;
  const Plan& plan;
  Index index;
  Counters counters;

  [[nodiscard]] Index rows() const { return batches.bounds[index + 1] - batches.bounds[index]; }
  [[nodiscard]] const StepSettings& settings() const { return batches.settings[index]; }
};

// What has gone wrong in a step. Any thread may set a flag, and all read them after a barrier.
struct Failures {
  [[nodiscard]] bool any() const { return diverged || bad_input || risky || error; }

  // Clears the failures and returns the outcome, or throws what a callback threw. Bad input
  // comes before divergence, and that before a risky step.
  Outcome take_outcome() {
    if (!any()) return Outcome::kFine;
    const Outcome outcome = bad_input  ? Outcome::kBadInput
                            : diverged ? Outcome::kDiverged
                                       : Outcome::kRisky;
    bad_input = diverged = risky = false;
    if (error) std::rethrow_exception(std::exchange(error, nullptr));
    return outcome;
  }

  // Every worker must call this. Worker 0 runs the callback, in the default floating-point mode,
  // while the others wait. Returns false if it threw.
  template <class Callback>
  bool run_callback(const Callback& callback, Worker& worker) {
    worker.wait();
    if (worker.index == 0) {
      try {
        const FloatMode mode(platform::kDefaultMode);
        callback();
      } catch (...) {
        error = std::current_exception();
        // Without a C++ exception, this is Python unwinding a daemon thread as it exits.
        if (!error) sleep_until_exit();
      }
    }
    worker.wait();
    return !error;
  }

  std::exception_ptr error;
  std::atomic<bool> bad_input = false;
  std::atomic<bool> diverged = false;
  std::atomic<bool> risky = false;  // the guard refused a step that might overflow
};

}  // namespace fusemlp
