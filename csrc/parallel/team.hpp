// Runs one function on a team of threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <limits>

#include "base/machine.hpp"

namespace fusemlp {

double seconds_now();

[[noreturn]] void sleep_until_exit();

// A thread's index in a team, and the size of that team.
struct Rank {
  Index index = 0;
  Index size = 1;
  // If this is set, the threads' shares of any work are unequal: thread i's is edges[i + 1] -
  // edges[i], and edges[0] is 0.
  const Index* edges = nullptr;
  // If this is set, each tensor, by its number, is updated by one thread alone.
  const Index* tensor_owners = nullptr;

  [[nodiscard, gnu::always_inline]] Index edge(Index thread) const {
    return edges != nullptr ? edges[thread] : thread;
  }

  // This thread's part of a range, cut at multiples of `grain`.
  [[nodiscard, gnu::always_inline]] Range part_of(Range whole, Index grain = 1) const {
    return whole.scaled({edge(index), edge(index + 1)}, edge(size), grain);
  }
};

// A count on which threads wait for each other. It has a pair of cache lines to itself, since some
// processors fetch lines in pairs.
struct alignas(2 * machine::kCacheLine) Counter {
  std::atomic<Index> count{0};
};

class Simulation;

// A thread of a running team.
class Worker : public Rank {
 public:
  // A default worker is a team of one.
  Worker() = default;
  Worker(Rank rank, Counter& arrivals, Simulation* simulation = nullptr)
      : Rank(rank), arrivals_(&arrivals), simulation_(simulation) {}

  // Waits at a barrier.
  void wait() {
    if (size > 1) wait_for_others();
  }

  // Lets the others pass the next barrier before this thread waits at it. Returns whether this call
  // was the last arrival there.
  bool arrive();

  // Sets a counter, for a thread that waits for it to reach that count.
  void publish(Counter& counter, Index count);
  // Spins for a few microseconds, and then yields in case the cores are shared.
  void wait_for(const Counter& counter, Index count);

  // If this is set, waiting adds its time to it.
  double* waited_seconds = nullptr;

 private:
  void wait_for_others();

  Counter* arrivals_ = nullptr;
  Simulation* simulation_ = nullptr;
  Index awaited_ = 0;
  bool has_arrived_ = false;
};

// Says how the number of threads and the strategy are chosen. Tests use kAll and kRotating to
// reach, on any machine, what the tuner picks only on some.
enum class ThreadPolicy : std::uint8_t {
  kTuned,      // as many threads as pay, and the fastest strategy
  kAll,        // every thread, however small the work
  kRotating,   // every thread, and another strategy at each step
  kSimulated,  // every thread, but one at a time, as parallel/simulation.hpp explains
};
inline std::atomic<ThreadPolicy> thread_policy = ThreadPolicy::kTuned;
// Unless this is negative, training takes the strategy of this number, and does not tune.
inline std::atomic<Index> forced_strategy = -1;

// How many threads a call may use.
struct alignas(8) Threads {
  std::int32_t most = 1;
  // If the user chose no number, available_threads() may lower `most`.
  bool is_default = false;
  // If this is set, the threads must not be pinned to the cores that OpenMP would pick.
  bool is_unpinned = false;

  // Returns how many threads to use for `cycles` of work, so that each gets at least `grain`
  // cycles.
  [[nodiscard]] Index for_work(Index cycles, Index grain) const;
};

// This limits the threads in a build without OpenMP. Python sets it from OMP_NUM_THREADS, and so
// does threadpoolctl.
inline std::atomic<int> thread_limit = std::numeric_limits<int>::max();

// Returns the number of threads that the OpenMP runtime, or else `thread_limit`, allows.
Index available_threads();
bool has_openmp();

void run_team(Index size, bool is_unpinned, void (*body)(const void*, Worker&),
              const void* context);

// Calls body(worker) on each of at most `size` threads, of which the caller's has index 0. The
// body runs with subnormal numbers flushed to zero, and must not throw.
template <class Body>
void run_team(Index size, const Threads& threads, const Body& body) {
  run_team(
      size, threads.is_unpinned,
      [](const void* context, Worker& worker) { (*static_cast<const Body*>(context))(worker); },
      &body);
}

}  // namespace fusemlp
