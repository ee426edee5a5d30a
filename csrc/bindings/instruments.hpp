// What only tests and benchmarks call: policies that reach every kernel and strategy, and
// measurements of the processor.
#pragma once

#include "bindings/arrays.hpp"
#include "bindings/gil.hpp"
#include "parallel/simulation.hpp"

namespace fusemlp {

// Measures the peak number of float32 operations a second, over all the threads.
inline double multiply_add_rate(Index threads, Index rounds) {
  const NoGil no_gil;
  const double start = seconds_now();
  double operations = 0;
  run_team(threads, Threads{}, [&](Worker& worker) {
    const double own = spin_multiply_adds(rounds);
    if (worker.index == 0) operations = own * static_cast<double>(worker.size);
  });
  return operations / (seconds_now() - start);
}

// Measures a round in which each of two threads writes some bytes, waits, reads as many, and waits
// again. If the bytes `cross`, it reads those that the other wrote.
inline double exchange_seconds(Index bytes, bool cross, Index rounds) {
  const NoGil no_gil;
  const Index items = bytes / kCacheLine * kLineItems<float>;
  const std::array buffers{Buffer<float>(items), Buffer<float>(items)};
  const double start = seconds_now();
  run_team(2, Threads{}, [&](Worker& worker) {
    for (Index round = 0; round < rounds; ++round) {
      std::fill_n(buffers[worker.index].data, items, static_cast<float>(round));
      worker.wait();
      all_finite(buffers[cross ? 1 - worker.index : worker.index].data, items);
      worker.wait();
    }
  });
  return (seconds_now() - start) / static_cast<double>(rounds);
}

inline void define_instruments(py::module_& module) {
  module.def("set_thread_policy",
             [](int policy) { thread_policy = static_cast<ThreadPolicy>(policy); });
  module.def("force_strategy", [](Index number) { forced_strategy = number; });
  module.def("take_simulated_time", [] {
    const SimulatedTime total = Simulation::take_total();
    return py::make_tuple(total.seconds, total.waits);
  });
  module.def("uses_fused_dots", &uses_fused_dots);
  module.def("set_integer_policy", [](int policy, bool rounds_all) {
    dot_policy = static_cast<DotPolicy>(policy);
    always_rounds = rounds_all;
  });
  module.def("multiply_add_rate", &multiply_add_rate);
  module.def("exchange_seconds", &exchange_seconds);
}

}  // namespace fusemlp
