// A pool of plain threads, which runs teams where OpenMP is missing or cannot be used.
#pragma once

#include <functional>
#include <thread>

#include "base/machine.hpp"
#include "base/platform.hpp"
#include "parallel/team.hpp"

namespace fusemlp {

// Waits until the condition holds. It spins at first, and then yields the core.
template <class Condition>
void spin_until(const Condition& holds) {
  for (Index spins = 0; !holds(); ++spins) {
    if (spins < machine::kSpins) {
      platform::relax();
    } else {
      std::this_thread::yield();
    }
  }
}

// Calls work(rank) on the calling thread and on up to `size` - 1 others, which stay for later
// calls.
void run_on_own_threads(Index size, const std::function<void(Rank)>& work);

}  // namespace fusemlp
