// Maxout and softmax, the hidden activations in which a unit depends on other units.
#include "kernels/outputs.hpp"
#include "layers/kinds.hpp"
#include "layers/pieces.hpp"

namespace fusemlp {
namespace {

// Takes for each unit the largest of several pieces, which lie one after another in the input. The
// first wins a tie.
template <class T>
class Maxout : public Stage<T> {
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit Maxout(const StageContext<T>& context)
      : Stage<T>(context), pieces_(in_.width / out_.width), winners_(context.rows, out_.width) {}

  void forward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    const Index units = out_.width;
    for_each_vector<T>(slice.rows, units, [&](Index row, Index column) {
      Vec<T> best = load(in_.value.at(row, column));
      Vec<T> winner(0);
      for (Index piece = 1; piece < pieces_; ++piece) {
        const Vec<T> x = load_piece<T>(in_.value, row, piece * units + column);
        const auto wins = (x > best) | isnan(x);
        best = select(wins, x, best);
        winner = select(wins, Vec<T>(static_cast<T>(piece)), winner);
      }
      store(out_.value.at(row, column), first_lanes(best, units - column));
      store(winners_.at(row, column), winner);
    });
    // A derivative comes from the piece whose value has won.
    for (Index row = slice.rows.begin; this->terms_ > 1 && row < slice.rows.end; ++row) {
      if (row == this->value_row(row)) continue;
      std::copy_n(winners_.at(this->value_row(row)), units, winners_.at(row));
      take_winners(in_.value, row, out_.value);
    }
  }

  void backward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    const Index units = out_.width;
    for (Index row = slice.rows.begin; row < slice.rows.end; ++row) {
      for (Index piece = 0; piece < pieces_; ++piece) {
        for (Index column = 0; column < units; column += kLanes<T>) {
          const auto won = load(winners_.at(row, column)) == static_cast<T>(piece);
          store_piece<T>(in_.gradient, row, piece * units + column,
                         select(won, load(out_.gradient.at(row, column)), Vec<T>(0)));
        }
      }
    }
  }

  void tangent(const Pass& /*pass*/, Range rows, Workspace<T>& /*workspace*/) override {
    for (Index row = rows.begin; row < rows.end; ++row)
      take_winners(in_.gradient, row, out_.gradient);
  }

 private:
  void take_winners(Matrix<T> from, Index row, Matrix<T> to) const {
    for (Index unit = 0; unit < out_.width; ++unit) {
      const auto winner = static_cast<Index>(*winners_.at(row, unit));
      *to.at(row, unit) = *from.at(row, winner * out_.width + unit);
    }
  }

  Index pieces_;
  Buffer<T> winners_;
};

template <class T>
class Softmax : public Stage<T> {
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  using Stage<T>::Stage;

  void forward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    for (Index row = slice.rows.begin; row < slice.rows.end; ++row) {
      Outputs<T, false>{in_.value.at(row), nullptr, out_.value.at(row), in_.width, 0, {}, {}, {}}
          .softmax();
    }
  }

  void backward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    multiply_by_jacobian(out_.gradient, slice.rows, in_.gradient);
  }

  void tangent(const Pass& /*pass*/, Range rows, Workspace<T>& /*workspace*/) override {
    multiply_by_jacobian(in_.gradient, rows, out_.gradient);
  }

  [[nodiscard]] Index cycles() const override {
    return 2 * machine::kRowReduction + machine::kSmoothVector * vectors_for<T>(in_.width);
  }

 private:
  // Computes p (g - sum of p g). The Jacobian is symmetric, so this serves both directions.
  void multiply_by_jacobian(Matrix<T> from, Range rows, Matrix<T> to) const {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Outputs<T, false> outputs{
          out_.value.at(row), from.at(row), to.at(row), in_.width, 0, {}, {}, {}};
      const Vec<T> mean =
          outputs.sum([&](Index j) { return outputs.output(j) * outputs.target(j); });
      for (Index j = 0; j < outputs.size(); ++j) {
        outputs.set_result(j, outputs.output(j) * (outputs.target(j) - mean));
      }
    }
  }
};

}  // namespace

constinit const StageKind kinds::kMaxout = StageKind::of<Maxout>("maxout");
constinit const StageKind kinds::kSoftmax = StageKind::of<Softmax>("softmax");

}  // namespace fusemlp
