// A skip connection, x + f(x): a Fork stands before the stages of f and a Join after them.
#include "kernels/vector.hpp"
#include "layers/kinds.hpp"

namespace fusemlp {
namespace {

template <class T>
void add_rows(Matrix<T> left, Matrix<T> right, Range rows, Index width, Matrix<T> to) {
  for_each_vector<T>(rows, width, [&](Index row, Index column) {
    store(to.at(row, column), load(left.at(row, column)) + load(right.at(row, column)));
  });
}

// Passes its input on, and adds the gradients of both paths on the way back.
template <class T>
class Fork : public Stage<T> {
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit Fork(const StageContext<T>& context)
      : Stage<T>(context), joined_(context.other_end->gradient) {}

  void forward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    copy_rows<T>(in_.value, slice.rows, in_.width, out_.value);
  }

  void backward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    add_rows<T>(out_.gradient, joined_, slice.rows, in_.width, in_.gradient);
  }

  void tangent(const Pass& /*pass*/, Range rows, Workspace<T>& /*workspace*/) override {
    copy_rows<T>(in_.gradient, rows, in_.width, out_.gradient);
  }

 private:
  Matrix<T> joined_;
};

// Adds the input of the matching Fork to its own.
template <class T>
class Join : public Stage<T> {
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit Join(const StageContext<T>& context) : Stage<T>(context), skipped_(*context.other_end) {}

  void forward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    add_rows<T>(in_.value, skipped_.value, slice.rows, in_.width, out_.value);
  }

  void backward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    copy_rows<T>(out_.gradient, slice.rows, in_.width, in_.gradient);
  }

  void tangent(const Pass& /*pass*/, Range rows, Workspace<T>& /*workspace*/) override {
    add_rows<T>(in_.gradient, skipped_.gradient, rows, in_.width, out_.gradient);
  }

 private:
  const Node<T>& skipped_;
};

}  // namespace

constinit const StageKind kinds::kFork = StageKind::of<Fork>("fork");
constinit const StageKind kinds::kJoin = StageKind::of<Join>("join");

}  // namespace fusemlp
