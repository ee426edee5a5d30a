// Runs one function on a team of threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <limits>

#include "base/range.hpp"

namespace fusemlp {

double seconds_now();

[[noreturn]] void sleep_until_exit();

// A thread's index in a team, and the size of that team.
struct Rank {
  Index index = 0;
  Index size = 1;

  // This thread's part of a range, cut at multiples of `grain`.
  [[nodiscard, gnu::always_inline]] Range part_of(Range whole, Index grain = 1) const {
    return whole.part(index, size, grain);
  }
};

// A thread of a running team.
class Worker : public Rank {
 public:
  // A default worker is a team of one.
  Worker() = default;
  Worker(Rank rank, std::atomic<Index>& arrivals) : Rank(rank), arrivals_(&arrivals) {}

  // Waits at a barrier. It spins for a few microseconds, and then yields in case the cores are
  // shared.
  void wait() {
    if (size > 1) wait_for_others();
  }

 private:
  void wait_for_others();

  std::atomic<Index>* arrivals_ = nullptr;
  Index awaited_ = 0;
};

// Says how the number of threads and the strategy are chosen. Tests use kAll and kRotating to
// reach, on any machine, what the tuner picks only on some.
enum class ThreadPolicy : std::uint8_t {
  kTuned,     // as many threads as pay, and the fastest strategy
  kAll,       // every thread, however small the work
  kRotating,  // every thread, and another strategy at each step
};
inline std::atomic<ThreadPolicy> thread_policy = ThreadPolicy::kTuned;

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
