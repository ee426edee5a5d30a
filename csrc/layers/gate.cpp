// The gate of a gated linear unit (Dauphin and others, 2017). Its input holds a and then b, and it
// computes activation(a) b. Its one setting is the activation's parameter.
#include "layers/kinds.hpp"
#include "layers/pieces.hpp"

namespace fusemlp {
namespace {

template <class T>
class Gate : public Stage<T> {
  using Stage<T>::spec_;
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit Gate(const StageContext<T>& context)
      : Stage<T>(context),
        zeros_(out_.width),
        gates_(context.rows, out_.width),
        changes_(context.backward_rows(), out_.width),
        activation_(spec_.activation, static_cast<T>(spec_.settings.at(0)), {zeros_.data, 0},
                    gates_, out_.width, context.backward_rows()) {}

  void forward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    const Index units = out_.width;
    for_each_block(slice.rows, [&](Range rows) {
      activation_.forward()({in_.value.from(rows.begin, 0), rows, {0, units}});
      for_each_vector<T>(rows, units, [&](Index row, Index column) {
        const Vec<T> product = load(gates_.at(row, column)) * second(in_.value, row, column);
        store(out_.value.at(row, column), first_lanes(product, units - column));
      });
    });
  }

  void backward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    const Index units = out_.width;
    for_each_block(slice.rows, [&](Range rows) {
      apply_slope(out_.gradient, rows);
      for_each_vector<T>(rows, units, [&](Index row, Index column) {
        store(in_.gradient.at(row, column),
              load(changes_.at(row, column)) * second(in_.value, row, column));
      });
      for_each_vector<T>(rows, units, [&](Index row, Index column) {
        const Vec<T> product = load(out_.gradient.at(row, column)) * load(gates_.at(row, column));
        store_piece<T>(in_.gradient, row, units + column, first_lanes(product, units - column));
      });
    });
  }

  void tangent(const Pass& /*pass*/, Range rows, Workspace<T>& /*workspace*/) override {
    apply_slope(in_.gradient, rows);
    for_each_vector<T>(rows, out_.width, [&](Index row, Index column) {
      const Vec<T> change = fma(load(changes_.at(row, column)), second(in_.value, row, column),
                                load(gates_.at(row, column)) * second(in_.gradient, row, column));
      store(out_.gradient.at(row, column), first_lanes(change, out_.width - column));
    });
  }

  [[nodiscard]] Index cycles() const override {
    return (activation_.cycles() + machine::kPlainVector) * vectors_for<T>(out_.width);
  }

 private:
  // Cuts the rows into blocks whose four matrices stay in L1 between loops.
  template <class Body>
  void for_each_block(Range rows, const Body& body) const {
    const Index count = ceil_div(4 * machine::kKilobyte / kBytes<T>, out_.width);
    for (Index first = rows.begin; first < rows.end; first += count) body(rows.block(first, count));
  }

  // Loads a vector of b.
  [[nodiscard, gnu::always_inline]] Vec<T> second(Matrix<T> both, Index row, Index column) const {
    return load_piece(both, row, out_.width + column);
  }

  // Sets `changes_` to the first columns of a matrix, times the activation's slope.
  void apply_slope(Matrix<T> from, Range rows) const {
    const BackwardTarget<T> slope = activation_.backward(changes_);
    slope.epilogue()({from.from(rows.begin, 0), rows, {0, out_.width}});
  }

  Buffer<T> zeros_;
  Buffer<T> gates_;
  Buffer<T> changes_;
  ActivationEpilogues<T> activation_;
};

}  // namespace

constinit const StageKind kinds::kGate = StageKind::of<Gate>("gate");

}  // namespace fusemlp
