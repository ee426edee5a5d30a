// Skip connections. These are the sequences of stages, where f and g are any stages:
//
//   Fork, f, Join              x + f(x)
//   Fork, f, Concatenation     x beside f(x)
//   Fork, f, Branch, g, Join   f(x) + g(x)
//
// A Fork or a Branch sends its input ahead, and the next Join, Concatenation or Branch at the same
// depth receives it.
#include "layers/kinds.hpp"
#include "layers/pieces.hpp"

namespace fusemlp {
namespace {

// Adds the first `width` columns of `right`, which may have more, to `left`.
template <class T>
void add_rows(Matrix<T> left, Matrix<T> right, Range rows, Index width, Matrix<T> to) {
  for_each_vector<T>(rows, width, [=](Index row, Index column) {
    store(to.at(row, column),
          load(left.at(row, column)) + first_lanes(load(right.at(row, column)), width - column));
  });
}

// Passes its input on, and adds the gradients of both paths on the way back.
template <class T>
class Fork : public Stage<T> {
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit Fork(const StageContext<T>& context)
      : Stage<T>(context), received_(context.skip.end->gradient) {}

  void forward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    copy_rows<T>(in_.value, slice.rows, in_.width, out_.value);
  }

  void backward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    add_rows<T>(out_.gradient, received_, slice.rows, in_.width, in_.gradient);
  }

  void tangent(const Pass& /*pass*/, Range rows, Workspace<T>& /*workspace*/) override {
    copy_rows<T>(in_.gradient, rows, in_.width, out_.gradient);
  }

 private:
  Matrix<T> received_;
};

// A stage that receives the values that an earlier one sent ahead.
template <class T>
class Receiver : public Stage<T> {
 public:
  explicit Receiver(const StageContext<T>& context)
      : Stage<T>(context), skipped_(*context.skip.start) {}

  [[nodiscard]] bool has_backward() const override { return this->in_.has_gradient; }

 protected:
  const Node<T>& skipped_;
};

// Adds the skipped values to its input.
template <class T>
class Join : public Receiver<T> {
  using Stage<T>::in_;
  using Stage<T>::out_;
  using Receiver<T>::skipped_;

 public:
  using Receiver<T>::Receiver;

  void forward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    add_rows<T>(in_.value, skipped_.value, slice.rows, in_.width, out_.value);
  }

  void backward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    copy_rows<T>(out_.gradient, slice.rows, in_.width, in_.gradient);
  }

  void tangent(const Pass& /*pass*/, Range rows, Workspace<T>& /*workspace*/) override {
    add_rows<T>(in_.gradient, skipped_.gradient, rows, in_.width, out_.gradient);
  }
};

// Gives the skipped values, followed by its input.
template <class T>
class Concatenation : public Receiver<T> {
  using Stage<T>::in_;
  using Stage<T>::out_;
  using Receiver<T>::skipped_;

 public:
  using Receiver<T>::Receiver;

  void forward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    concatenate(skipped_.value, in_.value, slice.rows, out_.value);
  }

  void backward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    for_each_vector<T>(slice.rows, in_.width, [&](Index row, Index column) {
      const Vec<T> gradient = load_piece<T>(out_.gradient, row, skipped_.width + column);
      store(in_.gradient.at(row, column), first_lanes(gradient, in_.width - column));
    });
  }

  void tangent(const Pass& /*pass*/, Range rows, Workspace<T>& /*workspace*/) override {
    concatenate(skipped_.gradient, in_.gradient, rows, out_.gradient);
  }

 private:
  void concatenate(Matrix<T> first, Matrix<T> second, Range rows, Matrix<T> to) const {
    copy_rows<T>(first, rows, skipped_.width, to);
    for_each_vector<T>(rows, in_.width, [&](Index row, Index column) {
      store_piece(to, row, skipped_.width + column,
                  first_lanes(load(second.at(row, column)), in_.width - column));
    });
  }
};

// Gives the skipped values, and sends its own input ahead in their place.
template <class T>
class Branch : public Receiver<T> {
  using Stage<T>::in_;
  using Stage<T>::out_;
  using Receiver<T>::skipped_;

 public:
  explicit Branch(const StageContext<T>& context)
      : Receiver<T>(context), received_(context.skip.end->gradient) {}

  void forward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    copy_rows<T>(skipped_.value, slice.rows, out_.width, out_.value);
  }

  void backward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    copy_rows<T>(received_, slice.rows, in_.width, in_.gradient);
  }

  void tangent(const Pass& /*pass*/, Range rows, Workspace<T>& /*workspace*/) override {
    copy_rows<T>(skipped_.gradient, rows, out_.width, out_.gradient);
  }

 private:
  Matrix<T> received_;
};

}  // namespace

constinit const StageKind kinds::kFork = StageKind::of<Fork>("fork");
constinit const StageKind kinds::kJoin = StageKind::of<Join>("join");
constinit const StageKind kinds::kConcatenation = StageKind::of<Concatenation>("concatenation");
constinit const StageKind kinds::kBranch = StageKind::of<Branch>("branch");

}  // namespace fusemlp
