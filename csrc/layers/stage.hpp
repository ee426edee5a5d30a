// A network is a chain of stages, each of which reads one node and writes the next.
//
// A backward pass writes all of its input's gradient, padding included, so that nothing of an
// earlier batch, such as a NaN, can reach a later one.
#pragma once

#include <optional>
#include <string>

#include "layers/node.hpp"
#include "optim/row_updates.hpp"

namespace fusemlp {

// What Python says of a stage.
struct StageSpec {
  std::string kind;
  Index width = 0;  // of its output
  std::vector<Tensor> tensors;
  std::string activation;
  std::vector<double> settings;

  [[nodiscard]] bool learns() const {
    return std::ranges::any_of(tensors, [](const Tensor& tensor) { return !tensor.is_frozen; });
  }
};

// What a pass knows of its batch.
struct Pass {
  Index rows = 0;
  Index first_row = 0;          // the place of these rows in the whole batch
  bool is_training = false;     // dropout is on
  bool rows_are_apart = false;  // no row's result may depend on how many others there are
  std::uint64_t dropout_key = 0;
  double dropout_factor = 1;  // multiplies every dropout rate
};

// What each thread has to itself.
template <class T>
struct Workspace {
  Scratch<T> dense;
  std::optional<SparseScratch<T>> sparse;
  RowTerms<T> terms{};
};

// All that a stage is built from.
template <class T>
struct StageContext {
  const StageSpec& spec;
  Node<T>& in;
  Node<T>& out;
  Node<T>* far_end;  // of a skip connection that starts or ends here
  T* parameters;
  Index rows;  // the most that a batch has
  Index index;

  [[nodiscard]] Matrix<T> tensor(std::size_t which) const {
    return spec.tensors.at(which).in(parameters);
  }
  // The rows of a buffer that only the backward pass needs.
  [[nodiscard]] Index backward_rows() const { return out.has_gradient ? rows : 0; }
};

template <class T>
class Stage {
 public:
  explicit Stage(const StageContext<T>& context)
      : spec_(context.spec), in_(context.in), out_(context.out) {}
  virtual ~Stage() = default;
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;

  // in.value -> out.value
  virtual void forward(const Pass& pass, const Slice& slice, Workspace<T>& workspace) = 0;

  // Ends a forward pass that was cut into halves, after a barrier.
  virtual void join_halves(Range /*rows*/) {}

  // out.gradient -> in.gradient. It runs only if has_backward().
  virtual void backward(const Pass& pass, const Slice& slice, Workspace<T>& workspace) = 0;

  // in.gradient -> out.gradient, where both now hold a change of the values. Like backward(), it
  // may follow one forward pass many times if the stage does not learn. Its rows are dense.
  virtual void tangent(const Pass& pass, Range rows, Workspace<T>& workspace) = 0;

  [[nodiscard]] virtual bool has_backward() const { return out_.has_gradient; }

  // Sums this thread's piece of each parameter's gradient over the rows, and hands it to the
  // updater.
  virtual void update(Index /*rows*/, const Updater<T>& /*updater*/, Rank /*rank*/,
                      Partition /*partition*/, Workspace<T>& /*workspace*/) {}

  // Only a stage that has a shape can be divided otherwise than by rows.
  [[nodiscard]] virtual std::optional<ProductShape> shape() const { return std::nullopt; }

  // Roughly the cycles that one row's forward pass takes.
  [[nodiscard]] virtual Index cycles() const = 0;

 protected:
  const StageSpec& spec_;
  Node<T>& in_;
  Node<T>& out_;
};

// A kind of stage, for both types.
struct StageKind {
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
