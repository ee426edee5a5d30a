// Runs a cost, or a classifier's link, over rows of linear outputs.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/matrix.hpp"
#include "base/taylor_table.hpp"

namespace fusemlp {

// Describes derivatives by the inputs, which take the place of a model's linear outputs.
struct DerivativeSpec {
  // A function of some linear outputs: "softmax", "exp" or an activation.
  struct Link {
    std::string name;
    Range columns;
  };
  // The results of the links follow the linear outputs, as further columns.
  std::vector<Link> links;
  // Output i is the derivative of columns[i] by inputs[i].
  std::vector<MultiIndex> inputs;
  std::vector<Index> columns;
};

// Describes a cost. One without a name is external: the caller computes it, and gives the engine
// its gradient.
struct CostSpec {
  std::string name;
  Index target_width = 0;
  std::vector<double> settings;
  // These are the rows of Outputs::by_target, or empty for their defaults.
  std::vector<double> by_target;
  // If there are heads, the cost is their sum. Their linear outputs lie side by side, and so do
  // their targets, after which each head has a column of factors on the rows' weights.
  std::vector<CostSpec> heads;
  // A head has this many linear outputs, this factor on its cost, and a further one on only its
  // gradient.
  Index outputs = 0;
  double weight = 1;
  double emphasis = 1;
  // Unless this is empty, the cost is a function of these, and not of the linear outputs.
  DerivativeSpec derivatives{};

  [[nodiscard]] bool is_external() const { return name.empty(); }
};

// The buffers of a batch that a Head reads and writes.
template <class T>
struct HeadBatch {
  Matrix<T> outputs;
  Matrix<T> targets;
  Matrix<T> results;  // gradients or probabilities
  const T* weights;   // one for each row
  T* costs;           // one for each row, times its weight
  T gradient_scale;
};

// Runs a cost's kernel for one thread. With few outputs it transposes the rows, so that each lane
// of a vector is another row.
template <class T>
class Head {
 public:
  // `batch_rows` chooses the kernel, which affects rounding, so prediction passes a constant.
  // One that `is_part` of a sum gets its rows already transposed.
  Head(const CostSpec& spec, Index width, Index batch_rows, bool is_part = false);

  void cost(const HeadBatch<T>& batch, Range rows) const { run(cost_, batch, rows); }

  void link(const HeadBatch<T>& batch, Range rows) const { run(link_, batch, rows); }
  [[nodiscard]] bool has_link() const { return link_ != nullptr; }

 private:
  // A kernel takes one row or, transposed, as many rows as a vector has lanes.
  using Kernel = void (*)(const Head&, const HeadBatch<T>&);

  template <class Cost, bool Across, bool Link>
  static void kernel(const Head& head, const HeadBatch<T>& batch);
  static void sum_of_heads(const Head& whole, const HeadBatch<T>& batch);
  template <class Cost, bool Across>
  void choose();
  void run(Kernel kernel, const HeadBatch<T>& batch, Range rows) const;

  Kernel cost_ = nullptr;
  Kernel link_ = nullptr;
  std::vector<T> settings_;
  Buffer<T> by_target_;
  Index width_;
  Index target_width_;
  T weight_;
  T emphasis_;
  std::vector<Head> heads_;
  // This is empty unless the kernels work across rows.
  Buffer<T> transposed_;
};

std::vector<std::string_view> cost_names();

}  // namespace fusemlp
