// Runs one function on a team of threads.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "layers/stage.hpp"

#ifdef _OPENMP
#include <omp.h>
#include <pthread.h>
#endif

namespace fusemlp {

inline double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

[[noreturn]] inline void sleep_until_exit() {
  for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
}

// Sets this thread's floating-point mode for its lifetime.
class FloatMode {
 public:
#if defined(__x86_64__)
  // All exceptions masked, rounding to nearest, and subnormals flushed on the way in and out.
  static constexpr std::uint64_t kFlushToZero = 0x9FC0;
  static constexpr std::uint64_t kDefault = 0x1F80;
  static std::uint64_t get() { return _mm_getcsr(); }
  static void set(std::uint64_t mode) { _mm_setcsr(mode); }
  static void relax() { _mm_pause(); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlushToZero = 1U << 24U;
  static constexpr std::uint64_t kDefault = 0;
  static std::uint64_t get() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
  static void relax() { asm volatile("yield"); }
#else
#error "fusemlp runs on x86-64 and 64-bit Arm."
#endif

  // A dead unit's Adam moments turn subnormal within 800 steps, and would then slow every step.
  explicit FloatMode(std::uint64_t mode = kFlushToZero) : saved_(get()) { set(mode); }
  ~FloatMode() { set(saved_); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
  std::uint64_t saved_;
};

// A member of a running team.
class Worker : public Member {
 public:
  Worker(Member member, std::atomic<Index>& arrivals) : Member(member), arrivals_(arrivals) {}

  // A barrier. It spins for a few microseconds, and then yields in case the cores are shared.
  void wait() {
    if (size == 1) return;
    awaited_ += size;
    if (arrivals_.fetch_add(1, std::memory_order_acq_rel) + 1 == awaited_) return;
    for (Index spins = 0; arrivals_.load(std::memory_order_acquire) < awaited_; ++spins) {
      if (spins < kSpins) {
        FloatMode::relax();
      } else {
        std::this_thread::yield();
      }
    }
  }

 private:
  static constexpr Index kSpins = 300;
  std::atomic<Index>& arrivals_;
  Index awaited_ = 0;
};

#ifdef _OPENMP
// After a fork, the thread that forked still believes in its pool of workers, and libgomp would
// wait for them for ever. Any other thread gets a new pool.
inline thread_local bool pool_is_stale = false;
inline const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { pool_is_stale = true; });
#endif

// What the OpenMP runtime allows: it follows OMP_NUM_THREADS, threadpoolctl and the affinity mask.
inline Index available_threads() {
#ifdef _OPENMP
  return std::min({omp_get_max_threads(), omp_get_num_procs(), omp_get_thread_limit()});
#else
  return 1;
#endif
}

// Calls body(worker) on each of at most `threads` threads. The body must not throw.
template <class Body>
void run_team([[maybe_unused]] Index threads, const Body& body) {
  struct alignas(2 * kCacheLine) {
    std::atomic<Index> count{0};
  } arrivals;
  const auto work = [&](Member member) {
    const FloatMode mode;
    Worker worker(member, arrivals.count);
    body(worker);
  };
#ifdef _OPENMP
  if (threads > 1) {
    const auto region = [&] {
#pragma omp parallel num_threads(static_cast<int>(threads))
      work({omp_get_thread_num(), omp_get_num_threads()});
    };
    return pool_is_stale ? std::thread(region).join() : region();
  }
#endif
  work({0, 1});
}

// How many threads a call may use.
struct Threads {
  Index most = 1;
  bool exact = false;   // use them all, however small the work; for tests and measurements
  bool capped = false;  // `most` is a default, which the runtime may lower

  // A thread earns its place with `grain` cycles of work.
  [[nodiscard]] Index for_work(Index cycles, Index grain) const {
    const Index useful = exact ? most : std::clamp<Index>(cycles / grain, 1, most);
    return useful > 1 && capped ? std::min(useful, available_threads()) : useful;
  }
};

}  // namespace fusemlp
