// Picks, by the clock, among strategies for a step that all give the same bits.
//
// Whether threads pay depends on how far apart the cores are and on who else is using them, and
// both change while a fit runs. The best strategy so far runs nearly all the steps. Each other one
// gets a short trial now and then, so rarely that trials cost about 1% of the time.
#pragma once

#include <utility>
#include <vector>

#include "base/range.hpp"

namespace fusemlp {

class Tuner {
 public:
  // Strategy 0 is the first guess. A tuner that `rotates` ignores the clock, and goes from each
  // strategy to each other in turn, a step at a time.
  explicit Tuner(std::size_t strategies = 1, bool rotates = false)
      : records_(strategies), rotates_(rotates) {}

  [[nodiscard]] std::size_t strategy() const { return running_; }
  [[nodiscard]] Index changes() const { return changes_; }

  // How long to run before the next report. At least one step runs.
  [[nodiscard]] double seconds_left() const {
    if (rotates_) return 0;
    if (records_.size() == 1) return kForever;
    if (!warm_) return kTrial / 2 - turn_.seconds;
    return (running_ == best_ ? std::clamp(clock_ / 8, kTrial, kTurn) : kTrial) - turn_.seconds;
  }

  // A turn may take many reports, since a caller may ask for one step at a time.
  void report(double seconds, Index rows) {
    turn_.seconds += seconds;
    turn_.rows += static_cast<double>(rows);
    if (seconds_left() > 0) return;
    const std::size_t before = running_;
    if (rotates_) {
      const std::size_t pair = ++turns_ / 2;
      running_ = (turns_ % 2 == 0 ? pair / records_.size() : pair) % records_.size();
    } else {
      end_turn(std::exchange(turn_, {}));
    }
    changes_ += running_ != before ? 1 : 0;
  }

 private:
  static constexpr double kForever = 1e9;
  static constexpr double kTrial = 200e-6;
  static constexpr double kTurn = 2e-3;
  static constexpr double kMemory = 10e-3;  // a few of the scheduler's time slices
  static constexpr double kMargin = 0.97;
  static constexpr double kPatience = 100;
  static constexpr double kFirstPatience = 8;

  struct Record {
    double seconds = 0;
    double rows = 0;
    double due = 0;
    [[nodiscard]] double pace() const { return seconds / std::max(rows, 1.0); }
  };

  void end_turn(const Record& turn) {
    clock_ += turn.seconds;
    Record& record = records_[running_];
    if (running_ != best_) lost_ += turn.seconds - turn.rows * records_[best_].pace();
    // The first turn after a change moves weights between caches, and may wake threads.
    if (!std::exchange(warm_, true) || turn.rows == 0) return;
    const double kept = running_ == best_ ? kMemory / (kMemory + turn.seconds) : 0;
    record.seconds = record.seconds * kept + turn.seconds;
    record.rows = record.rows * kept + turn.rows;
    if (running_ != best_) {
      if (record.pace() < kMargin * records_[best_].pace()) std::swap(best_, running_);
      records_[running_].due = clock_ + kPatience * std::max(lost_, kTrial) + clock_ / 16;
      warm_ = &record == &records_[best_];
      running_ = best_;
      return;
    }
    for (std::size_t other = 0; other < records_.size(); ++other) {
      // A strategy that has never run may lose as much as a turn takes. One that was once far
      // faster than the best is now is tried early.
      const Record& rival = records_[other];
      const double due = rival.rows == 0 ? kFirstPatience * turn.seconds : rival.due;
      const bool overtaken = rival.rows > 0 && rival.pace() < record.pace() / 2;
      if (other != best_ && (clock_ >= due || overtaken)) {
        running_ = other;
        warm_ = false;
        lost_ = 0;
        return;
      }
    }
  }

  std::vector<Record> records_;
  bool rotates_;
  Record turn_;
  std::size_t turns_ = 0;
  std::size_t best_ = 0;
  std::size_t running_ = 0;
  Index changes_ = 0;
  bool warm_ = false;
  double clock_ = 0;  // seconds of training
  double lost_ = 0;   // by the trial that is running
};

}  // namespace fusemlp
