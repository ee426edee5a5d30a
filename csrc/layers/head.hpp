// Runs a cost, or a classifier's link, over rows of linear outputs.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/matrix.hpp"

namespace fusemlp {

// Without a name, the cost is the caller's, who gives the engine its gradient.
struct CostSpec {
  std::string name;
  Index target_width = 0;
  std::vector<double> settings;
  std::vector<double> by_target;  // the rows of Outputs::by_target, or empty for their defaults

  [[nodiscard]] bool is_external() const { return name.empty(); }
};

template <class T>
struct HeadBatch {
  Matrix<T> outputs;
  Matrix<T> targets;
  Matrix<T> results;  // gradients or probabilities
  const T* weights;   // one for each row
  T* costs;           // one for each row, times its weight
  T gradient_scale;
};

// One thread's room for a vector's worth of rows, transposed.
template <class T>
class Head {
 public:
  // `batch_rows` bears on rounding, so prediction passes a constant.
  Head(const CostSpec& spec, Index width, Index batch_rows);

  void cost(const HeadBatch<T>& batch, Range rows) const { run(cost_, batch, rows); }

  void link(const HeadBatch<T>& batch, Range rows) const { run(link_, batch, rows); }
  [[nodiscard]] bool has_link() const { return link_ != nullptr; }

 private:
  // Takes one row, or a vector's worth that has been transposed.
  using Kernel = void (*)(const Head&, const HeadBatch<T>&);

  template <class Cost, bool Across, bool Link>
  static void kernel(const Head& head, const HeadBatch<T>& batch);
  template <class Cost, bool Across>
  void choose();
  void run(Kernel kernel, const HeadBatch<T>& batch, Range rows) const;

  Kernel cost_ = nullptr;
  Kernel link_ = nullptr;
  std::vector<T> settings_;
  Buffer<T> by_target_;
  Index width_;
  Index target_width_;
  Buffer<T> room_;  // empty unless the kernels work across rows
};

std::vector<std::string_view> cost_names();

}  // namespace fusemlp
