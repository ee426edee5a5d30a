// The stage that clips values to fixed bounds. Its settings are the lower bounds and then the upper
// ones, either one for all the columns or one for each.
#include "kernels/vector.hpp"
#include "layers/kinds.hpp"

namespace fusemlp {
namespace {

template <class T>
class Clip : public Stage<T> {
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  // The padding has the bounds 0 and 0, so it stays zero.
  explicit Clip(const StageContext<T>& context)
      : Stage<T>(context), low_(in_.width), high_(in_.width) {
    const std::vector<double>& bounds = context.spec.settings;
    const Index count = std::ssize(bounds) / 2;
    for (Index column = 0; column < in_.width; ++column) {
      const Index place = count == 1 ? 0 : column;
      low_.data[column] = static_cast<T>(bounds.at(place));
      high_.data[column] = static_cast<T>(bounds.at(count + place));
    }
  }

  void forward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    if (this->terms_ > 1) apply_slopes(slice.rows, in_.value, out_.value);
    for_each_vector<T>(slice.rows, in_.width, [&](Index row, Index column) {
      if (row == this->value_row(row))
        store(out_.value.at(row, column), clipped(load(in_.value.at(row, column)), column));
    });
  }

  void backward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    apply_slopes(slice.rows, out_.gradient, in_.gradient);
  }

  void tangent(const Pass& /*pass*/, Range rows, Workspace<T>& /*workspace*/) override {
    apply_slopes(rows, in_.gradient, out_.gradient);
  }

 private:
  // Comparisons leave a NaN as it is, which min() and max() might not.
  [[nodiscard]] Vec<T> clipped(Vec<T> x, Index column) const {
    const Vec<T> low = load(low_.data + column);
    const Vec<T> high = load(high_.data + column);
    return select(x > high, high, select(x < low, low, x));
  }

  // The slope is 1 between the bounds and on them, and 0 outside.
  void apply_slopes(Range rows, Matrix<T> from, Matrix<T> to) const {
    for_each_vector<T>(rows, in_.width, [&](Index row, Index column) {
      const Vec<T> x = load(in_.value.at(this->value_row(row), column));
      const Vec<T> slope = select(clipped(x, column) == x, Vec<T>(1), Vec<T>(0));
      store(to.at(row, column), load(from.at(row, column)) * slope);
    });
  }

  Buffer<T> low_;
  Buffer<T> high_;
};

}  // namespace

constinit const StageKind kinds::kClip = StageKind::of<Clip>("clip");

}  // namespace fusemlp
