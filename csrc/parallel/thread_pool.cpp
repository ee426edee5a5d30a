#include "parallel/thread_pool.hpp"

#include <pthread.h>

#include <memory>
#include <system_error>
#include <utility>
#include <vector>

namespace fusemlp {
namespace {

// An idle helper stays awake this long, since waking it takes as long as a small step.
constexpr double kAwakeSeconds = 2e-3;

// How a thread hands work to one helper. The helper owns it too, so nobody has to join it.
struct alignas(machine::kCacheLine) Mailbox {
  std::atomic<int> is_full = 0;
  const std::function<void(Rank)>* work = nullptr;  // null ends the helper
  Rank rank;

  void post(const std::function<void(Rank)>* next, Rank place) {
    work = next;
    rank = place;
    is_full = 1;
    is_full.notify_one();
  }

  void serve() {
    for (;;) {
      const double bedtime = seconds_now() + kAwakeSeconds;
      spin_until([&] { return is_full != 0 || seconds_now() > bedtime; });
      is_full.wait(0);
      if (work == nullptr) return;
      (*work)(rank);
      is_full = 0;
    }
  }
};

struct Pool {
  std::vector<std::shared_ptr<Mailbox>> helpers;
  bool is_busy = false;

  ~Pool() {
    if (is_busy) return;  // the process is ending from within the work
    for (const auto& helper : helpers) helper->post(nullptr, {});
  }

  // Returns how many helpers there are, which is fewer than wanted if the system refuses more.
  Index grow(Index wanted) {
    helpers.reserve(wanted);
    while (std::ssize(helpers) < wanted) {
      auto mailbox = std::make_shared<Mailbox>();
      try {
        std::thread([mailbox] { mailbox->serve(); }).detach();
      } catch (const std::system_error&) {
        return std::ssize(helpers);
      }
      helpers.push_back(std::move(mailbox));
    }
    return wanted;
  }
};

thread_local Pool pool;
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { pool.helpers.clear(); });

}  // namespace

void run_on_own_threads(Index size, const std::function<void(Rank)>& work) {
  if (pool.is_busy) return work({});  // the user's cost has called a model
  const Index helpers = pool.grow(size - 1);
  pool.is_busy = true;
  for (Index i = 0; i < helpers; ++i) pool.helpers[i]->post(&work, {i + 1, helpers + 1});
  work({0, helpers + 1});
  for (const auto& helper : pool.helpers) spin_until([&] { return helper->is_full == 0; });
  pool.is_busy = false;
}

}  // namespace fusemlp
