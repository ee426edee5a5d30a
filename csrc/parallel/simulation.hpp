// Estimates how long a team would take on as many cores as it has threads, for bench/cores.py.
//
// The threads take turns, and each runs alone until it must wait. Each has a clock of its own,
// which counts the time that it runs. A wait sets that clock to the latest of those that it waited
// for. What a wait itself costs, and what data costs to cross between cores, is for the caller to
// add.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <vector>

#include "parallel/team.hpp"

namespace fusemlp {

// The sums over the simulated teams so far, of each one's slowest thread.
struct SimulatedTime {
  double seconds = 0;
  Index waits = 0;
};

class Simulation {
 public:
  static void run(Index size, void (*body)(const void*, Worker&), const void* context);
  // Returns the time of the teams since the last call. Only one team may run at a time.
  static SimulatedTime take_total();

  // Records that a thread is about to do its part in bringing a counter to `count`.
  void note_arrival(Index thread, const Counter& counter, Index count);
  void wait_for(Index thread, const Counter& counter, Index count);

 private:
  explicit Simulation(Index size) : clocks_(size), turns_(size), has_ended_(size) {}

  void stop_clock(Index thread);
  void pass_turn(Index thread);
  void await_turn(Index thread);

  std::vector<SimulatedTime> clocks_;
  double started_at_ = 0;
  std::map<std::pair<const Counter*, Index>, SimulatedTime> arrivals_;
  std::mutex mutex_;
  std::vector<std::condition_variable> turns_;
  std::vector<bool> has_ended_;
  Index running_ = 0;
};

}  // namespace fusemlp
