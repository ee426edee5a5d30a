// Stages whose one tensor holds a learned number a for each column: a scale, and PReLU.
#include "kernels/activations.hpp"
#include "layers/kinds.hpp"
#include "layers/vector_update.hpp"

namespace fusemlp {
namespace {

// Each function below is x times a slope, so a sparse batch stays sparse. by_parameter() is the
// derivative by a of x times the slope at `value`, where x is that value or one of its derivatives.

// a x
struct Scaled {
  template <class V>
  static ValueAndSlope<V> apply(V x, V a) {
    return {x * a, a};
  }
  template <class V>
  static V by_parameter(V x, V /*value*/) {
    return x;
  }
};

// max(0, x) + a min(0, x)
struct ParametricRelu : LeakyRelu {
  template <class V>
  static V by_parameter(V x, V value) {
    return select(value > 0, V(0), x);
  }
};

template <class T, class Function>
class PerUnit : public Stage<T> {
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit PerUnit(const StageContext<T>& context)
      : Stage<T>(context),
        parameters_(context.tensor(0).data),
        summands_(in_.is_sparse && out_.has_gradient ? kPartialSums : context.backward_rows(),
                  in_.width) {
    out_.sparse.added = in_.sparse.added;
  }

  void forward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    if (in_.is_sparse) {
      for (Index row = slice.rows.begin; row < slice.rows.end; ++row) {
        T* values = out_.sparse.start_row(in_.sparse, row);
        for (Index i = 0; i < in_.sparse.rows[row].count; ++i)
          values[i] = at_entry(row, i).value.first();
      }
      return;
    }
    for_each_vector<T>(slice.rows, in_.width, [&](Index row, Index column) {
      store(out_.value.at(row, column), load(in_.value.at(row, column)) * slope(row, column));
    });
  }

  void backward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) override {
    if (in_.is_sparse) {
      for (Index row = slice.rows.begin; in_.has_gradient && row < slice.rows.end; ++row) {
        for (Index i = 0; i < in_.sparse.rows[row].count; ++i) {
          in_.sparse.gradients_of(row)[i] =
              out_.sparse.gradients_of(row)[i] * at_entry(row, i).slope.first();
        }
      }
      return;
    }
    for_each_vector<T>(slice.rows, in_.width, [&](Index row, Index column) {
      const Vec<T> x = load(in_.value.at(row, column));
      const Vec<T> gradient = load(out_.gradient.at(row, column));
      store(summands_.at(row, column), gradient * Function::by_parameter(x, value(row, column)));
      if (in_.has_gradient) store(in_.gradient.at(row, column), gradient * slope(row, column));
    });
  }

  void tangent(const Pass& /*pass*/, Range rows, Workspace<T>& /*workspace*/) override {
    for_each_vector<T>(rows, in_.width, [&](Index row, Index column) {
      store(out_.gradient.at(row, column), load(in_.gradient.at(row, column)) * slope(row, column));
    });
  }

  void update(Index rows, const Updater<T>& updater, Rank rank, Partition /*partition*/,
              Workspace<T>& /*workspace*/) override {
    const Tensor& tensor = this->spec_.tensors[0];
    if (in_.is_sparse) sum_entries(rows, own_columns<T>(tensor, rank));
    update_vector<T>(tensor, summands_, in_.is_sparse ? kPartialSums : rows, updater, rank);
  }

  void pack_gradient(Range rows, const PackedGradient<T>& to) const override {
    pack_vector<T>(this->spec_.tensors[0], summands_, rows, to);
  }

 private:
  [[nodiscard, gnu::always_inline]] Vec<T> value(Index row, Index column) const {
    return load(in_.value.at(this->value_row(row), column));
  }

  [[nodiscard, gnu::always_inline]] Vec<T> slope(Index row, Index column) const {
    return Function::apply(value(row, column), load(parameters_ + column)).slope;
  }

  [[nodiscard]] ValueAndSlope<Vec<T>> at_entry(Index row, Index entry) const {
    const SparseRow<T>& entries = in_.sparse.rows[row];
    return Function::apply(Vec<T>(entries.values[entry]),
                           Vec<T>(parameters_[entries.columns[entry]]));
  }

  // Adds each term to the partial sum that it would join in a dense batch, which gives the same
  // bits.
  void sum_entries(Index rows, Range columns) {
    for (Index which = 0; which < kPartialSums; ++which) {
      std::fill_n(summands_.at(which, columns.begin), columns.size(), T{0});
    }
    for (Index row = 0; row < rows; ++row) {
      const SparseRow<T>& entries = in_.sparse.rows[row];
      const Index end = entries.first_from(columns.end);
      for (Index i = entries.first_from(columns.begin); i < end; ++i) {
        const Vec<T> x(entries.values[i]);
        const T factor = Function::by_parameter(x, x).first();
        *summands_.at(partial_sum_of(row, rows), entries.columns[i]) +=
            out_.sparse.gradients_of(row)[i] * factor;
      }
    }
  }

  const T* parameters_;
  Buffer<T> summands_;
};

template <class T>
using Scale = PerUnit<T, Scaled>;
template <class T>
using Prelu = PerUnit<T, ParametricRelu>;

}  // namespace

constinit const StageKind kinds::kScale =
    StageKind::of<Scale>("scale", StageKind::Sparse::kKeepsSparse);
constinit const StageKind kinds::kPrelu =
    StageKind::of<Prelu>("prelu", StageKind::Sparse::kKeepsSparse);

}  // namespace fusemlp
