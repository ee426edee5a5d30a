#include "parallel/thread_pool.hpp"

#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace fusemlp {
namespace {

// An idle helper stays awake this long, since waking it takes as long as a small step.
constexpr double kAwakeSeconds = 2e-3;

// How a thread hands work to one helper.
struct alignas(machine::kCacheLine) Mailbox {
  std::atomic<int> is_full = 0;
  const std::function<void(Rank)>* work = nullptr;
  Rank rank;
  // An atomic's own wait() loses wake-ups in MinGW's libstdc++ 12.
  std::atomic<bool> is_asleep = false;
  std::mutex mutex;
  std::condition_variable bell;

  void post(const std::function<void(Rank)>* next, Rank place) {
    work = next;
    rank = place;
    is_full = 1;
    if (is_asleep) {
      const std::scoped_lock lock(mutex);
      bell.notify_one();
    }
  }

  void sleep() {
    std::unique_lock lock(mutex);
    is_asleep = true;
    bell.wait(lock, [&] { return is_full != 0; });
    is_asleep = false;
  }

  [[noreturn]] void serve() {
    for (;;) {
      const double bedtime = seconds_now() + kAwakeSeconds;
      spin_until([&] { return is_full != 0 || seconds_now() > bedtime; });
      if (is_full == 0) sleep();
      (*work)(rank);
      is_full = 0;
    }
  }
};

// The helpers of one caller at a time. Pools are never destroyed, so nothing has to be done as a
// thread or the process ends, which is unsafe on Windows.
struct Pool {
  std::vector<std::unique_ptr<Mailbox>> helpers;
  Pool* next_idle = nullptr;

  // Returns how many helpers there are, which is fewer than wanted if the system refuses more.
  Index grow(Index wanted) {
    try {
      helpers.reserve(wanted);
      while (std::ssize(helpers) < wanted) {
        auto mailbox = std::make_unique<Mailbox>();
        std::thread(&Mailbox::serve, mailbox.get()).detach();
        helpers.push_back(std::move(mailbox));
      }
    } catch (const std::exception&) {
      return std::ssize(helpers);
    }
    return wanted;
  }
};

// The latest to be used is the first, since its helpers may still be awake.
Pool* idle_pools = nullptr;
std::atomic<bool> is_taking_pool = false;
thread_local bool is_in_team = false;

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): the handler runs later
[[maybe_unused]] const int kForkHandler = platform::on_fork(nullptr, nullptr, []() noexcept {
  idle_pools = nullptr;
  is_taking_pool = false;
});

// Adds a pool to the idle ones, or without one takes the first.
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
  if (is_in_team) return work({});  // the user's cost has called a model
  Pool* pool = exchange_pool(nullptr);
  if (pool == nullptr) pool = new Pool;
  const Index helpers = pool->grow(size - 1);
  is_in_team = true;
  for (Index i = 0; i < helpers; ++i) pool->helpers[i]->post(&work, {i + 1, helpers + 1});
  work({0, helpers + 1});
  for (const auto& helper : pool->helpers) spin_until([&] { return helper->is_full == 0; });
  is_in_team = false;
  exchange_pool(pool);
}

}  // namespace fusemlp
