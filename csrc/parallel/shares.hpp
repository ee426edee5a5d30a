// Gives each thread of a team a share of the work that is proportional to its measured speed, so
// that an efficiency core, or one that another process also uses, does not set the pace.
#pragma once

#include <cmath>
#include <vector>

#include "parallel/team.hpp"

namespace fusemlp {

class Shares {
 public:
  explicit Shares(Index team = 1) : threads_(team), edges_(team + 1) { update_edges(); }

  // These are for Rank::edges.
  [[nodiscard]] const Index* edges() const { return edges_.data(); }

  // Records that a thread took `seconds`, its waits left out, for its share of some rows. Each
  // thread calls this for itself.
  void report(Rank rank, Index rows, double seconds) {
    const auto share = static_cast<double>(rank.edge(rank.index + 1) - rank.edge(rank.index)) /
                       static_cast<double>(rank.edge(rank.size));
    threads_[rank.index].rows += share * static_cast<double>(rows);
    threads_[rank.index].seconds += seconds;
  }

  // Takes in the reports of a run of so many seconds, after the team has ended.
  void update(double seconds) {
    update_edges();
    const double kept = kAveragingTime / (kAveragingTime + seconds);
    for (Speed& thread : threads_) thread = {thread.rows * kept, thread.seconds * kept};
  }

 private:
  // Speeds are averaged over many of the scheduler's time slices.
  static constexpr double kAveragingTime = 50e-3;
  // The fastest thread has a share of this size. No other has less than an eighth of that, or its
  // speed could no longer be measured.
  static constexpr Index kLargest = 32;

  struct alignas(machine::kCacheLine) Speed {
    double rows = 0;
    double seconds = 0;
    [[nodiscard]] double rate() const { return (rows + 1e-12) / (seconds + 1e-12); }
  };

  void update_edges() {
    const double fastest = std::ranges::max(threads_, {}, &Speed::rate).rate();
    for (std::size_t i = 0; i < threads_.size(); ++i) {
      const Index share = std::lround(kLargest * threads_[i].rate() / fastest);
      edges_[i + 1] = edges_[i] + std::max(share, kLargest / 8);
    }
  }

  std::vector<Speed> threads_;
  std::vector<Index> edges_;
};

}  // namespace fusemlp
