// A network is a chain of stages, each of which reads one node and writes the next.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "kernels/csr.hpp"
#include "layers/cut.hpp"
#include "layers/updater.hpp"

namespace fusemlp {

// What Python says of a stage.
struct StageSpec {
  std::string kind;
  Index width = 0;  // of its output
  std::vector<Tensor> tensors;
  std::string activation;
  std::vector<double> settings;
};

// The values between two stages for one batch, and the cost's gradient with respect to them.
template <class T>
struct Node {
  Node(Index rows, Index width, bool has_gradient)
      : width(width),
        has_gradient(has_gradient),
        value(rows, width),
        gradient(has_gradient ? rows : 0, width) {}

  Index width;
  bool has_gradient;
  Buffer<T> value;
  Buffer<T> gradient;
  std::vector<SparseRow<T>> sparse;  // takes the place of `value` for sparse input
};

struct Step {
  Index rows = 0;
  Index first_row = 0;  // the place of these rows in the whole batch
  bool drops = false;   // dropout is on
  std::uint64_t dropout_key = 0;
  double dropout_factor = 1;  // multiplies every dropout rate
};

template <class T>
struct Workspace {
  Workspace(Index rows, Index depth) : dense(rows, depth) {}
  Scratch<T> dense;
  std::optional<SparseScratch<T>> sparse;
  // Its half of the input's columns, when two threads share the first stage by halves. In one
  // matrix, each core's prefetcher would run on into the other's half and take its lines away.
  std::unique_ptr<Buffer<T>> own_half;
};

// All that a stage is built from.
template <class T>
struct Site {
  const StageSpec& spec;
  Node<T>& in;
  Node<T>& out;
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
  explicit Stage(const Site<T>& site) : spec_(site.spec), in_(site.in), out_(site.out) {}
  virtual ~Stage() = default;
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;

  // in.value -> out.value
  virtual void forward(const Step& step, const Share& share, Workspace<T>& workspace) = 0;

  // out.gradient -> in.gradient. It runs only if has_backward().
  virtual void backward(const Step& step, const Share& share, Workspace<T>& workspace) = 0;

  [[nodiscard]] virtual bool has_backward() const {
    return in_.has_gradient || !spec_.tensors.empty();
  }

  // Ends a forward pass that was cut into halves, after a barrier.
  virtual void join_halves(Range /*rows*/) {}

  // Sums this member's piece of each parameter's gradient over the rows, and applies it.
  virtual void update(Range /*rows*/, const Updater<T>& /*updater*/, Member /*member*/, Cut /*cut*/,
                      Workspace<T>& /*workspace*/) {}

  // The cut that suits a team. More `eagerness` leans further from cutting by rows alone.
  [[nodiscard]] virtual Cut best_cut(Index /*rows*/, Index /*team*/, double /*eagerness*/) const {
    return {};
  }

  // Roughly the cycles that one row's forward pass takes.
  [[nodiscard]] virtual Index cycles() const { return 4 * vectors_for<T>(in_.width); }

 protected:
  // Updates a tensor of one row, whose gradient is the sum of the rows of `terms`.
  void update_vector(std::size_t which, Matrix<T> terms, Range rows, const Updater<T>& updater,
                     Member member) const {
    const Tensor& tensor = spec_.tensors[which];
    const Range columns = Range{0, tensor.columns}.part(member.rank, member.size, kLineItems<T>);
    if (columns.empty()) return;
    const UpdateTarget<T> target = updater.target(tensor);
    sum_columns(terms.from(rows.begin, 0), rows.size(), columns, updater.deferred(target));
  }

  const StageSpec& spec_;
  Node<T>& in_;
  Node<T>& out_;
};

}  // namespace fusemlp
