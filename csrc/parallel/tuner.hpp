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

// Divides training into intervals, times each, and chooses the strategy for the next.
class Tuner {
 public:
  // Strategy 0 is the first guess. A tuner that `rotates` ignores the clock, and changes strategy
  // at every step, so that each strategy follows each other one. If it `has_long_steps`, the guess
  // is seldom far off and a trial is costly, so a short fit makes none.
  explicit Tuner(std::size_t strategies = 1, bool rotates = false, bool has_long_steps = false)
      : timings_(strategies), rotates_(rotates), has_long_steps_(has_long_steps) {}

  [[nodiscard]] std::size_t strategy() const { return running_; }
  [[nodiscard]] Index changes() const { return changes_; }

  // Returns how long to run before the next report. At least one step runs.
  [[nodiscard]] double seconds_left() const {
    if (rotates_) return 0;
    if (timings_.size() == 1) return kForever;
    if (!warm_) return kTrial / 2 - interval_.seconds;
    const double longest = running_ == best_ ? kLongestInterval : kTrial;
    return std::clamp(clock_ / 8, kTrial, longest) - interval_.seconds;
  }

  // Records that some rows took some seconds. An interval may take many reports, since a caller may
  // ask for one step at a time.
  void report(double seconds, Index rows) {
    interval_.seconds += seconds;
    interval_.rows += static_cast<double>(rows);
    if (seconds_left() > 0) return;
    const std::size_t before = running_;
    if (rotates_) {
      const std::size_t pair = ++rotations_ / 2;
      running_ = (rotations_ % 2 == 0 ? pair / timings_.size() : pair) % timings_.size();
    } else {
      end_interval(std::exchange(interval_, {}));
    }
    changes_ += running_ != before ? 1 : 0;
  }

 private:
  static constexpr double kForever = 1e9;
  // A trial takes this many seconds, and an interval of the best strategy at most kLongestInterval.
  static constexpr double kTrial = 200e-6;
  static constexpr double kLongestInterval = 2e-3;
  // The best strategy's speed is averaged over a few of the scheduler's time slices.
  static constexpr double kAveragingTime = 10e-3;
  // A strategy becomes the best if it takes less than this share of the best one's time.
  static constexpr double kMargin = 0.97;
  // A strategy is tried early if it once took less than this share of the best one's present time.
  static constexpr double kFarFaster = 0.8;
  // Training goes on for this many times what a trial lost, and that again for each other strategy
  // on trial, before the same one is tried again.
  static constexpr double kTrialSpacing = 100;
  static constexpr double kFirstTrialSpacing = 8;

  // The recent speed of a strategy, and the value of `clock_` at which it is next tried.
  struct Timing {
    double seconds = 0;
    double rows = 0;
    double next_trial = 0;
    [[nodiscard]] double row_seconds() const { return seconds / std::max(rows, 1.0); }
  };

  void end_interval(const Timing& interval) {
    clock_ += interval.seconds;
    Timing& timing = timings_[running_];
    const Timing& best = timings_[best_];
    if (running_ != best_) lost_ += interval.seconds - interval.rows * best.row_seconds();
    // The first interval after a change is not timed: it moves weights between caches, and may wake
    // threads.
    if (!std::exchange(warm_, true) || interval.rows == 0) return;
    const double kept =
        running_ == best_ ? kAveragingTime / (kAveragingTime + interval.seconds) : 0;
    timing.seconds = timing.seconds * kept + interval.seconds;
    timing.rows = timing.rows * kept + interval.rows;
    if (running_ != best_) {
      if (timing.row_seconds() < kMargin * best.row_seconds()) std::swap(best_, running_);
      const double spacing = kTrialSpacing * static_cast<double>(timings_.size() - 1);
      timings_[running_].next_trial = clock_ + spacing * std::max(lost_, kTrial) + clock_ / 16;
      warm_ = &timing == &timings_[best_];
      running_ = best_;
      return;
    }
    for (std::size_t other = 0; other < timings_.size(); ++other) {
      // The first trial of a strategy is assumed to lose a whole interval.
      const Timing& candidate = timings_[other];
      const double spacing =
          has_long_steps_ ? kTrialSpacing * static_cast<double>(other) : kFirstTrialSpacing;
      const double next_trial =
          candidate.rows == 0 ? spacing * interval.seconds : candidate.next_trial;
      const bool was_far_faster =
          candidate.rows > 0 && candidate.row_seconds() < kFarFaster * timing.row_seconds();
      if (other != best_ && (clock_ >= next_trial || was_far_faster)) {
        running_ = other;
        warm_ = false;
        lost_ = 0;
        return;
      }
    }
  }

  std::vector<Timing> timings_;
  bool rotates_;
  bool has_long_steps_;
  Timing interval_;
  std::size_t rotations_ = 0;
  std::size_t best_ = 0;
  std::size_t running_ = 0;
  Index changes_ = 0;
  bool warm_ = false;
  // This counts the seconds of training so far.
  double clock_ = 0;
  // The running trial has taken this many seconds more than the best strategy would have.
  double lost_ = 0;
};

}  // namespace fusemlp
