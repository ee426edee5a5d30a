// A network is a sequence of stages, each of which reads one node and writes the next.
//
// A backward pass writes all of its input's gradient, padding included, so that nothing of an
// earlier batch, such as a NaN, can reach a later one.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/taylor_table.hpp"
#include "kernels/instruction_set.hpp"
#include "kernels/integer_product.hpp"
#include "layers/node.hpp"
#include "layers/packed_gradient.hpp"
#include "optim/sparse_updates.hpp"

namespace fusemlp {

// Python's description of a stage.
struct StageSpec {
  std::string kind;
  // This is the width of the stage's output.
  Index width = 0;
  std::vector<Tensor> tensors;
  std::string activation;
  std::vector<double> settings;
  // These are the weights of a layer that has been quantized for serving.
  std::shared_ptr<const QuantizedWeights> quantized;
  // If this is set, the stage trains on 16-bit integers in the products where that is faster.
  bool may_round = false;
  // If this is set, the stage's output takes the memory of its input.
  bool is_in_place = false;

  [[nodiscard]] bool learns() const {
    return std::ranges::any_of(tensors, [](const Tensor& tensor) { return !tensor.is_frozen; });
  }

  // Says whether, in training, each row's result depends on the whole batch.
  [[nodiscard]] bool couples_rows() const {
    return std::ranges::any_of(
        tensors, [](const Tensor& tensor) { return tensor.is_statistic && !tensor.is_frozen; });
  }
};

// Two means for each column, over some rows. With `has_variance`, the second is the mean squared
// distance from the first.
struct Moments {
  Matrix<void> means;
  Index width;
  Index rows;
  bool has_variance;
};

// Makes moments those of all the processes that share a batch, and returns the number of its rows.
// Every thread of a team calls it.
using MomentSharing = std::function<Index(const Moments&, Worker&)>;

// What a pass knows of its batch.
struct Pass {
  Index rows = 0;
  // The rows of this pass start here in the whole batch.
  Index first_row = 0;
  // Dropout is on only in training.
  bool is_training = false;
  // If this is set, no row's result may depend on how many other rows there are.
  bool rows_are_independent = false;
  // This is cleared if each thread of the team has a batch of its own.
  bool is_shared = true;
  std::uint64_t dropout_key = 0;
  // Every dropout rate is multiplied by this.
  double dropout_factor = 1;
  // This is null unless other processes have rows of the batch.
  const MomentSharing* share_moments = nullptr;
};

// One thread's working memory.
template <class T>
struct Workspace {
  Scratch<T> dense;
  std::optional<SparseScratch<T>> sparse;
  IntegerScratch integers;
  SparseTerms<T> terms{};
};

// The far ends of the skip connections that a stage receives and sends. Either may be null.
template <class T>
struct SkipEnds {
  // The stage receives the values of this node.
  Node<T>* start = nullptr;
  // This is the output of the stage that receives this stage's input.
  Node<T>* end = nullptr;
};

// All that a stage is built from.
template <class T>
struct StageContext {
  const StageSpec& spec;
  Node<T>& in;
  Node<T>& out;
  SkipEnds<T> skip;
  T* parameters;
  // No batch has more rows than this.
  Index rows;
  Index index;
  // Each point of a batch has a row for each of these terms. Without derivatives there is one.
  const TaylorTable& taylor;

  [[nodiscard]] Matrix<T> tensor(std::size_t which) const {
    return spec.tensors.at(which).in(parameters);
  }
  // The rows of a buffer that only the backward pass needs.
  [[nodiscard]] Index backward_rows() const { return out.has_gradient ? rows : 0; }
};

// One layer, or a part of one, with its passes. Each thread of a team calls them for its own slice.
template <class T>
class Stage {
 public:
  explicit Stage(const StageContext<T>& context)
      : spec_(context.spec),
        in_(context.in),
        out_(context.out),
        taylor_(context.taylor),
        terms_(context.taylor.size()) {}
  virtual ~Stage() = default;
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;

  [[nodiscard]] const StageSpec& spec() const { return spec_; }
  [[nodiscard]] const Node<T>& input() const { return in_; }
  [[nodiscard]] const Node<T>& output() const { return out_; }

  // Computes out.value from in.value.
  virtual void forward(const Pass& pass, const Slice& slice, Workspace<T>& workspace) = 0;

  // Before forward() and backward(), a stage that couples rows finds here what it needs of the
  // whole batch. It waits for the team itself.
  virtual void summarize_values(const Pass& /*pass*/, Worker& /*worker*/) {}
  virtual void summarize_gradient(const Pass& /*pass*/, Worker& /*worker*/) {}

  // Ends a forward pass that was cut into halves, after a barrier.
  virtual void join_halves(Range /*rows*/) {}

  // Allocates what the stage needs to run such slices in a pipeline.
  virtual void reserve_for_pipeline(const Slice& /*slice*/) {}

  // Does the part of a pipeline's backward() that depends on the weights alone, once for all the
  // rows.
  virtual void prepare_backward(const Pass& /*pass*/, const Slice& /*slice*/) {}

  // Computes in.gradient from out.gradient. It runs only if has_backward().
  virtual void backward(const Pass& pass, const Slice& slice, Workspace<T>& workspace) = 0;

  // Differentiates in forward mode: it computes out.gradient from in.gradient, where both now hold
  // a change of the values. Like backward(), it may follow one forward pass many times if the stage
  // does not learn. Its rows are dense.
  virtual void tangent(const Pass& pass, Range rows, Workspace<T>& workspace) = 0;

  [[nodiscard]] virtual bool has_backward() const { return out_.has_gradient; }

  // Says whether the forward and backward passes read rows beyond their slice. The threads then
  // wait for each other before both.
  [[nodiscard]] virtual bool reads_all_rows() const { return false; }

  // Sums this thread's part of each tensor's gradient over the rows, and gives it to the updater.
  virtual void update(Index /*rows*/, const Updater<T>& /*updater*/, Rank /*rank*/,
                      Partition /*partition*/, Workspace<T>& /*workspace*/) {}

  // Sums each tensor's gradient over some points alone, after backward(). It runs only if the stage
  // learns, and only in a network that engine/derivatives.hpp has made.
  virtual void pack_gradient(Range /*rows*/, const PackedGradient<T>& /*to*/) const {}

  // Only a stage that has a shape can be divided otherwise than by rows.
  [[nodiscard]] virtual std::optional<ProductShape> shape() const { return std::nullopt; }

  // Roughly the cycles that one row's forward pass takes. The default suits an elementwise stage.
  [[nodiscard]] virtual Index cycles() const {
    return machine::kPlainVector * ceil_div(in_.width * kBytes<T>, vector_bytes());
  }

 protected:
  // Returns the row with the value of the point to which a row belongs.
  [[nodiscard]] Index value_row(Index row) const { return terms_ == 1 ? row : row - row % terms_; }

  const StageSpec& spec_;
  Node<T>& in_;
  Node<T>& out_;
  const TaylorTable& taylor_;
  const Index terms_;
};

// Makes the stages of one kind, for float and for double.
struct StageKind {
  // Says whether a stage needs a sparse batch made dense, keeps it sparse, or multiplies it into a
  // dense one.
  enum class Sparse : std::uint8_t { kNeedsDense, kKeepsSparse, kMultiplies };
  template <class T>
  using Make = Stage<T>* (*)(const StageContext<T>&);

  std::string_view name;
  Sparse sparse;
  std::tuple<Make<float>, Make<double>> makers;

  template <template <class> class Kind>
  static constexpr StageKind of(std::string_view name,
                                Sparse sparse = Sparse::kNeedsDense) noexcept {
    const auto make = []<class T>(const StageContext<T>& context) -> Stage<T>* {
      // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): this runs later, outside of()
      return new Kind<T>(context);
    };
    return {name, sparse, {Make<float>{make}, Make<double>{make}}};
  }

  template <class T>
  [[nodiscard]] std::unique_ptr<Stage<T>> make(const StageContext<T>& context) const {
    return std::unique_ptr<Stage<T>>(std::get<Make<T>>(makers)(context));
  }
};

}  // namespace fusemlp
