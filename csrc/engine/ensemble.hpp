// Runs the same rows through several models in one call, on one team of threads.
#pragma once

#include "engine/interface.hpp"

namespace fusemlp {

// Gives each member's values in float64 and in the user's units, or their weighted mean. Any number
// of threads may call at once.
class Ensemble {
 public:
  struct Member {
    // It takes no targets, and fills one matrix.
    Evaluator* evaluator;
    double weight;
    // These are the columns of that matrix that the ensemble gives, in order.
    std::vector<Index> columns;
  };

  // One member's rows for a call, and the scaling that it had when the call began.
  struct Input {
    Source rows;
    std::shared_ptr<const Scaling> scaling;
  };

  explicit Ensemble(std::vector<Member> members);

  // Fills `result`, which is (rows, width) if it `averages` and otherwise (members, rows, width).
  // Returns whether the input was finite. It may use as many threads as the first member.
  bool run(std::span<const Input> inputs, bool averages, double* result) const;

  // Sets `count` items to the weighted mean of the members', which lie one member after another.
  void mean_of(const double* values, Index count, double* result) const;

  [[nodiscard]] const std::vector<Member>& members() const { return members_; }
  [[nodiscard]] Index width() const { return std::ssize(members_[0].columns); }
  [[nodiscard]] Index weight_bytes() const { return weight_bytes_; }

 private:
  class Call;

  std::vector<Member> members_;
  Index weight_bytes_ = 0;
  Index row_cycles_ = 0;
  // This is the most columns that a member's evaluator fills.
  Index widest_ = 0;
};

}  // namespace fusemlp
