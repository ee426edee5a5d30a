// Starts the pool's threads, and gives them work.
#include "parallel/thread_pool.hpp"

#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace fusemlp {
namespace {

// An idle thread spins this long before it sleeps, since waking it takes as long as a small step.
constexpr double kAwakeSeconds = 2e-3;

// One thread of a pool, and the work that it has been given.
struct alignas(machine::kCacheLine) PoolThread {
  std::atomic<int> has_work = 0;
  const std::function<void(Rank)>* work = nullptr;
  Rank rank;
  // Sleeping uses a condition variable, since std::atomic::wait loses wake-ups in MinGW's libstdc++
  // 12.
  std::atomic<bool> is_asleep = false;
  std::mutex mutex;
  std::condition_variable wake_up;

  void assign(const std::function<void(Rank)>* next, Rank place) {
    work = next;
    rank = place;
    has_work = 1;
    if (is_asleep) {
      const std::scoped_lock lock(mutex);
      wake_up.notify_one();
    }
  }

  [[noreturn]] void run() {
    for (;;) {
      const double sleep_at = seconds_now() + kAwakeSeconds;
      spin_until([&] { return has_work != 0 || seconds_now() > sleep_at; });
      if (has_work == 0) {
        std::unique_lock lock(mutex);
        is_asleep = true;
        wake_up.wait(lock, [&] { return has_work != 0; });
        is_asleep = false;
      }
      (*work)(rank);
      has_work = 0;
    }
  }
};

// Threads that serve one caller at a time. Pools are never destroyed, so nothing has to be done as
// a thread or the process ends, which is unsafe on Windows.
struct Pool {
  std::vector<std::unique_ptr<PoolThread>> threads;
  Pool* next_idle = nullptr;

  // Starts threads, and returns how many to use. That is fewer than wanted if the system refuses
  // more.
  Index grow(Index wanted) {
    try {
      threads.reserve(wanted);
      while (std::ssize(threads) < wanted) {
        auto thread = std::make_unique<PoolThread>();
        std::thread(&PoolThread::run, thread.get()).detach();
        threads.push_back(std::move(thread));
      }
    } catch (const std::exception&) {
      return std::ssize(threads);
    }
    return wanted;
  }
};

// Idle pools form a stack, since the threads of the one used last may still be awake.
Pool* idle_pools = nullptr;
std::atomic<bool> is_taking_pool = false;
thread_local bool is_in_team = false;

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): the handler runs later
[[maybe_unused]] const int kForkHandler = platform::on_fork(nullptr, nullptr, []() noexcept {
  idle_pools = nullptr;
  is_taking_pool = false;
});

// Pushes a pool onto the stack of idle ones or, given null, pops one.
Pool* exchange_pool(Pool* pool) {
  spin_until([] { return !is_taking_pool.exchange(true); });
  if (pool != nullptr) {
    pool->next_idle = std::exchange(idle_pools, pool);
  } else if (idle_pools != nullptr) {
    pool = std::exchange(idle_pools, idle_pools->next_idle);
  }
  is_taking_pool = false;
  return pool;
}

}  // namespace

void run_on_own_threads(Index size, const std::function<void(Rank)>& work) {
  // Teams do not nest, as they would if the user's cost function called a model.
  if (is_in_team) return work({});
  Pool* pool = exchange_pool(nullptr);
  if (pool == nullptr) pool = new Pool;
  const Index threads = pool->grow(size - 1);
  is_in_team = true;
  for (Index i = 0; i < threads; ++i) pool->threads[i]->assign(&work, {i + 1, threads + 1});
  work({0, threads + 1});
  for (const auto& thread : pool->threads) spin_until([&] { return thread->has_work == 0; });
  is_in_team = false;
  exchange_pool(pool);
}

}  // namespace fusemlp
