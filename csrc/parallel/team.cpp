// Starts teams on OpenMP where that is safe, and on the engine's own thread pool otherwise.
#include "parallel/team.hpp"

#include <chrono>
#include <thread>

#include "base/machine.hpp"
#include "base/platform.hpp"
#include "parallel/simulation.hpp"
#include "parallel/thread_pool.hpp"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace fusemlp {
namespace {

#ifdef _OPENMP
// Chooses the size of a parallel region. GNU OpenMP ends the workers that a region does not use,
// and starts new ones for the next that needs them. So a region stays as large as the recent ones,
// and its spare threads do nothing.
class RegionSize {
 public:
  int for_team(Index team) {
    const double now = seconds_now();
    if (team >= size_ || now - needed_at_ > kKeptSeconds) {
      size_ = team;
      needed_at_ = now;
    }
    return static_cast<int>(size_);
  }

 private:
  // Waking a spare thread takes time too, so one that no team has needed for this long may end.
  static constexpr double kKeptSeconds = 5;

  Index size_ = 0;
  double needed_at_ = 0;
};
thread_local RegionSize region_size;
#endif

// GNU OpenMP gives each thread a pool of workers, which all that runtime's users share. After a
// fork, the thread that forked would wait for ever for workers that the child does not have.
#if defined(_OPENMP) && !defined(KMP_VERSION_MAJOR)

// A fork before this library was loaded may have left the main thread with such a stale pool.
const bool kWasForked = platform::was_forked();
bool& pool_is_stale() {
  thread_local bool is_stale = kWasForked && platform::is_main_thread();
  return is_stale;
}
thread_local bool pool_was_released = false;

// This function is looked up because another library may have loaded a runtime from before
// OpenMP 5.
constexpr const char* kPauseName = "omp_pause_resource_all";
using Pause = decltype(&omp_pause_resource_all);
const auto kPause = reinterpret_cast<Pause>(platform::loaded_function(kPauseName));

// Ends this thread's workers, so that parent and child each start new ones. A wheel brings its own
// copy of the runtime, so other libraries may have their workers in other copies.
void release_pool() {
  region_size = {};
  pool_was_released = false;
  if (pool_is_stale()) return;
  pool_was_released = kPause != nullptr && kPause(omp_pause_soft) == 0;
  for (void* pause : platform::loaded_functions("libgomp", kPauseName))
    reinterpret_cast<Pause>(pause)(omp_pause_soft);
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): the handlers run later
[[maybe_unused]] const int kForkHandlers = platform::on_fork(
    release_pool, nullptr, []() noexcept { pool_is_stale() = !pool_was_released; });

#elif defined(_OPENMP)
bool pool_is_stale() { return false; }
#endif

}  // namespace

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void sleep_until_exit() {
  for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
}

bool Worker::arrive() {
  if (std::exchange(has_arrived_, true)) return false;
  awaited_ += size;
  if (simulation_ != nullptr) simulation_->note_arrival(index, *arrivals_, awaited_);
  return arrivals_->count.fetch_add(1, std::memory_order_acq_rel) + 1 == awaited_;
}

void Worker::wait_for_others() {
  if (!arrive() || simulation_ != nullptr) wait_for(*arrivals_, awaited_);
  has_arrived_ = false;
}

void Worker::publish(Counter& counter, Index count) {
  if (simulation_ != nullptr) simulation_->note_arrival(index, counter, count);
  counter.count.store(count, std::memory_order_release);
}

void Worker::wait_for(const Counter& counter, Index count) {
  if (simulation_ != nullptr) return simulation_->wait_for(index, counter, count);
  const double start = waited_seconds != nullptr ? seconds_now() : 0;
  spin_until([&] { return counter.count.load(std::memory_order_acquire) >= count; });
  if (waited_seconds != nullptr) *waited_seconds += seconds_now() - start;
}

#ifdef _OPENMP
bool has_openmp() { return true; }
Index available_threads() {
  return std::min({omp_get_max_threads(), omp_get_num_procs(), omp_get_thread_limit()});
}
#else
bool has_openmp() { return false; }
Index available_threads() { return std::clamp(platform::cores(), 1, thread_limit.load()); }
#endif

Index Threads::for_work(Index cycles, Index grain) const {
  const bool is_tuned = thread_policy == ThreadPolicy::kTuned;
  const Index useful = is_tuned ? std::clamp<Index>(cycles / grain, 1, most) : most;
  return useful > 1 && is_default ? std::min(useful, available_threads()) : useful;
}

void run_team(Index size, [[maybe_unused]] bool is_unpinned, void (*body)(const void*, Worker&),
              const void* context) {
  if (thread_policy == ThreadPolicy::kSimulated) return Simulation::run(size, body, context);
  Counter arrivals;
  const auto work = [&](Rank rank) {
    const FloatMode mode;
    Worker worker(rank, arrivals);
    body(context, worker);
  };
  if (size == 1) return work({});
#ifdef _OPENMP
  if (!is_unpinned && !pool_is_stale()) {
#pragma omp parallel num_threads(region_size.for_team(size))
    if (omp_get_thread_num() < size)
      work({omp_get_thread_num(), std::min<Index>(size, omp_get_num_threads())});
    return;
  }
#endif
  run_on_own_threads(size, std::cref(work));
}

}  // namespace fusemlp
