// Runs the threads of a team in turns, and keeps their clocks.
#include "parallel/simulation.hpp"

#include <utility>

#include "parallel/thread_pool.hpp"

namespace fusemlp {
namespace {

SimulatedTime simulated_total;

SimulatedTime later(const SimulatedTime& x, const SimulatedTime& y) {
  return x.seconds < y.seconds ? y : x;
}

}  // namespace

void Simulation::run(Index size, void (*body)(const void*, Worker&), const void* context) {
  Simulation simulation(size);
  Counter arrivals;
  run_on_own_threads(size, [&](Rank rank) {
    const FloatMode mode;
    Worker worker(rank, arrivals, &simulation);
    simulation.await_turn(rank.index);
    simulation.started_at_ = seconds_now();
    body(context, worker);
    simulation.stop_clock(rank.index);
    simulation.has_ended_[rank.index] = true;
    simulation.pass_turn(rank.index);
  });
  const SimulatedTime last = std::ranges::max(simulation.clocks_, {}, &SimulatedTime::seconds);
  simulated_total = {simulated_total.seconds + last.seconds, simulated_total.waits + last.waits};
}

SimulatedTime Simulation::take_total() { return std::exchange(simulated_total, {}); }

void Simulation::note_arrival(Index thread, const Counter& counter, Index count) {
  stop_clock(thread);
  SimulatedTime& arrival = arrivals_[{&counter, count}];
  arrival = later(arrival, clocks_[thread]);
  started_at_ = seconds_now();
}

void Simulation::wait_for(Index thread, const Counter& counter, Index count) {
  stop_clock(thread);
  while (counter.count < count) {
    pass_turn(thread);
    await_turn(thread);
  }
  clocks_[thread] = later(clocks_[thread], arrivals_[{&counter, count}]);
  ++clocks_[thread].waits;
  started_at_ = seconds_now();
}

void Simulation::stop_clock(Index thread) {
  clocks_[thread].seconds += seconds_now() - started_at_;
}

void Simulation::pass_turn(Index thread) {
  const std::scoped_lock lock(mutex_);
  do {
    running_ = (running_ + 1) % std::ssize(turns_);
  } while (has_ended_[running_] && running_ != thread);
  turns_[running_].notify_one();
}

void Simulation::await_turn(Index thread) {
  std::unique_lock lock(mutex_);
  turns_[thread].wait(lock, [&] { return running_ == thread; });
}

}  // namespace fusemlp
