// A skip connection, x + f(x): a Fork stands before the stages of f and a Join after them.
#pragma once

#include "layers/stage.hpp"

namespace fusemlp {

template <class T>
void add_rows(Matrix<T> left, Matrix<T> right, Range rows, Index width, Matrix<T> to) {
  for_each_vector<T>(rows, width, [&](Index row, Index column) {
    store(to.at(row, column), load(left.at(row, column)) + load(right.at(row, column)));
  });
}

template <class T>
class Fork : public Stage<T> {
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  using Stage<T>::Stage;

  // Names the Join's output, and returns the values that skip to it.
  const Node<T>& close(const Node<T>& joined) {
    joined_ = joined.gradient;
    return in_;
  }

  void forward(const Step& /*step*/, const Share& share, Workspace<T>& /*workspace*/) override {
    copy_rows<T>(in_.value, share.rows, in_.width, out_.value);
  }

  void backward(const Step& /*step*/, const Share& share, Workspace<T>& /*workspace*/) override {
    add_rows<T>(out_.gradient, joined_, share.rows, in_.width, in_.gradient);
  }

 private:
  Matrix<T> joined_;
};

template <class T>
class Join : public Stage<T> {
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  Join(const Site<T>& site, Fork<T>& fork) : Stage<T>(site), skipped_(fork.close(out_).value) {}

  void forward(const Step& /*step*/, const Share& share, Workspace<T>& /*workspace*/) override {
    add_rows<T>(in_.value, skipped_, share.rows, in_.width, out_.value);
  }

  void backward(const Step& /*step*/, const Share& share, Workspace<T>& /*workspace*/) override {
    copy_rows<T>(out_.gradient, share.rows, in_.width, in_.gradient);
  }

 private:
  Matrix<T> skipped_;
};

}  // namespace fusemlp
