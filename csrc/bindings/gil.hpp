// Releases the GIL for a scope.
#pragma once

#include <pybind11/pybind11.h>

#include "engine/team.hpp"

namespace fusemlp {

class NoGil {
 public:
  NoGil() : state_(PyEval_SaveThread()) {}
  NoGil(const NoGil&) = delete;
  NoGil& operator=(const NoGil&) = delete;

  // As Python exits, it ends a daemon thread that asks for the GIL by unwinding its stack. From a
  // destructor that would abort the process.
  ~NoGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      sleep_until_exit();
    }
  }

 private:
  PyThreadState* state_;
};

}  // namespace fusemlp
