// Dropout. Settings: the rate, and whether training scales up what it keeps. If it does not,
// prediction scales down instead.
#pragma once

#include "layers/stage.hpp"

namespace fusemlp {

template <class T>
class DropoutMasks {
 public:
  DropoutMasks(const StageSpec& spec, Index stage, const Step& step)
      : key_(draw(step.dropout_key, stage)), first_row_(step.first_row) {
    const double rate = spec.settings[0] * (step.drops ? step.dropout_factor : 1);
    const bool rescales = spec.settings[1] != 0;
    if (step.drops) threshold_ = static_cast<std::uint32_t>(rate * 0x1p32);
    if (step.drops && rescales) kept_ = static_cast<T>(1 / (1 - rate));
    if (!step.drops && !rescales) kept_ = static_cast<T>(1 - rate);
  }

  [[nodiscard]] DropoutRow<T> row(Index row) const {
    return {draw(key_, first_row_ + row), threshold_, kept_};
  }

 private:
  std::uint64_t key_;
  Index first_row_;
  std::uint32_t threshold_ = 0;
  T kept_ = 1;
};

template <class T>
class Dropout : public Stage<T> {
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit Dropout(const Site<T>& site) : Stage<T>(site), index_(site.index) {}

  void forward(const Step& step, const Share& share, Workspace<T>& /*workspace*/) override {
    if (in_.sparse.empty()) return apply(step, share.rows, in_.value, out_.value);
    const DropoutMasks<T> masks(this->spec_, index_, step);
    for (Index row = share.rows.begin; row < share.rows.end; ++row) {
      out_.sparse[row] = in_.sparse[row];
      out_.sparse[row].dropout = masks.row(row);
    }
  }

  void backward(const Step& step, const Share& share, Workspace<T>& /*workspace*/) override {
    apply(step, share.rows, out_.gradient, in_.gradient);
  }

 private:
  void apply(const Step& step, Range rows, Matrix<T> from, Matrix<T> to) const {
    const DropoutMasks<T> masks(this->spec_, index_, step);
    const auto lines = static_cast<int>(ceil_div(in_.width, kLineItems<T>));
    for (Index row = rows.begin; row < rows.end; ++row) {
      const DropoutRow<T> mask = masks.row(row);
      const T* source = from.at(row);
      T* result = to.at(row);
#pragma omp simd
      for (int column = 0; column < lines * int{kLineItems<T>}; ++column) {
        result[column] = source[column] * mask.factor(column);
      }
    }
  }

  Index index_;
};

}  // namespace fusemlp
