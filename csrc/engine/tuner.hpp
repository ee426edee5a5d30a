// Picks, by the clock, among ways to run a step that all give the same bits.
//
// Whether threads pay depends on how far apart the cores are and on who else is using them, and
// both change while a fit runs. The best way so far runs nearly all the steps. Each other way gets
// a short trial now and then, so rarely that trials cost about 1% of the time.
#pragma once

#include <vector>

#include "kernels/vector.hpp"

namespace fusemlp {

class Tuner {
 public:
  // Way 0 is the first guess.
  explicit Tuner(std::size_t ways = 1) : ways_(ways) {}

  [[nodiscard]] std::size_t way() const { return running_; }

  // How long to run before the next report. A slice has at least one step.
  [[nodiscard]] double slice_seconds() const {
    if (ways_.size() == 1) return kForever;
    if (!warm_) return kTrial / 2;
    return running_ == best_ ? std::clamp(clock_ / 8, kTrial, kSlice) : kTrial;
  }

  void report(double seconds, Index rows) {
    clock_ += seconds;
    const auto work = static_cast<double>(rows);
    Way& way = ways_[running_];
    if (running_ != best_) lost_ += seconds - work * ways_[best_].pace();
    // The first slice after a change moves weights between caches, and may wake threads.
    if (!std::exchange(warm_, true) || rows == 0) return;
    const double kept = running_ == best_ ? kMemory / (kMemory + seconds) : 0;
    way.seconds = way.seconds * kept + seconds;
    way.rows = way.rows * kept + work;
    if (running_ != best_) {
      if (way.pace() < kMargin * ways_[best_].pace()) std::swap(best_, running_);
      ways_[running_].due = clock_ + kPatience * std::max(lost_, kTrial) + clock_ / 16;
      warm_ = &way == &ways_[best_];
      running_ = best_;
      return;
    }
    for (std::size_t other = 0; other < ways_.size(); ++other) {
      // A way that has never run may lose as much as a slice takes. A way that was once far faster
      // than the best is now is tried early.
      const Way& rival = ways_[other];
      const double due = rival.rows == 0 ? kFirstPatience * seconds : rival.due;
      const bool overtaken = rival.rows > 0 && rival.pace() < way.pace() / 2;
      if (other != best_ && (clock_ >= due || overtaken)) {
        running_ = other;
        warm_ = false;
        lost_ = 0;
        return;
      }
    }
  }

 private:
  static constexpr double kForever = 1e9;
  static constexpr double kTrial = 200e-6;
  static constexpr double kSlice = 2e-3;
  static constexpr double kMemory = 10e-3;  // a few of the scheduler's time slices
  static constexpr double kMargin = 0.97;
  static constexpr double kPatience = 100;
  static constexpr double kFirstPatience = 8;

  struct Way {
    double seconds = 0;
    double rows = 0;
    double due = 0;
    [[nodiscard]] double pace() const { return seconds / std::max(rows, 1.0); }
  };

  std::vector<Way> ways_;
  std::size_t best_ = 0;
  std::size_t running_ = 0;
  bool warm_ = false;
  double clock_ = 0;  // seconds of training
  double lost_ = 0;   // by the trial that is running
};

}  // namespace fusemlp
