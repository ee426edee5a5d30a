// The decay that a model's sparse first layer is owed between calls.
#pragma once

#include <atomic>
#include <vector>

#include "base/shrinkage.hpp"
#include "parallel/thread_pool.hpp"

namespace fusemlp {

// While anything is owed, one caller at a time may use the weights. It reads them through the
// shrinkage, or settles that. No holder may wait for Python.
class Ledger {
 public:
  class Hold {
   public:
    // The lock has the number of its process, so a child of a fork can take it over.
    explicit Hold(Ledger& ledger) : ledger_(ledger) {
      const int own = platform::process_id();
      spin_until([&] {
        const bool is_taken = ledger_.holder_.exchange(own) == own;
        had_to_wait_ |= is_taken;
        return !is_taken;
      });
    }
    Hold(const Hold&) = delete;
    ~Hold() { ledger_.holder_ = 0; }

    [[nodiscard]] bool had_to_wait() const { return had_to_wait_; }

   private:
    Ledger& ledger_;
    bool had_to_wait_ = false;
  };

  [[nodiscard]] bool is_open() const { return is_open_; }

  // A stamp of 1 for each input, for a caller that settles each step itself.
  [[nodiscard]] Shrinkage blank(const Tensor& tensor) {
    tensor_ = tensor;
    stamps_.resize(tensor.inputs(), 1);
    return {stamps_.data(), 1};
  }

  // The rest need a hold.
  void open(const Tensor& tensor) {
    if (!is_open_) owed_ = blank(tensor);
    is_open_ = true;
  }
  [[nodiscard]] Shrinkage owed() const { return owed_; }
  void set_level(double level) { owed_.level = level; }

  template <class T>
  void settle(T* parameters) {
    if (!is_open_) return;
    const FloatMode mode;
    std::exchange(owed_, {}).settle(tensor_, parameters, {0, tensor_.inputs()});
    is_open_ = false;
  }

 private:
  Tensor tensor_;
  std::vector<double> stamps_;
  Shrinkage owed_;
  std::atomic<bool> is_open_ = false;
  std::atomic<int> holder_ = 0;
};

}  // namespace fusemlp
