// Releases the GIL for a scope.
#pragma once

#include <pybind11/pybind11.h>

#include "parallel/team.hpp"

namespace fusemlp {

class NoGil {
 public:
  // Giving up the GIL for a microsecond of work would cost a waiting server more than it gains.
  static constexpr Index kLeastMultiplyAdds = Index{1} << 16U;

  explicit NoGil(Index multiply_adds = kLeastMultiplyAdds)
      : state_(multiply_adds < kLeastMultiplyAdds ? nullptr : PyEval_SaveThread()) {}
  NoGil(const NoGil&) = delete;
  NoGil& operator=(const NoGil&) = delete;

  // As Python exits, it ends a daemon thread that asks for the GIL by unwinding its stack. From a
  // destructor that would abort the process.
  ~NoGil() {
    try {
      if (state_ != nullptr) PyEval_RestoreThread(state_);
    } catch (...) {
      sleep_until_exit();
    }
  }

 private:
  PyThreadState* state_;
};

}  // namespace fusemlp
