// The dropout stage. Its settings are the rate, and whether training scales up what it keeps. If it
// does not, prediction scales down instead.
#include "base/random.hpp"
#include "kernels/vector.hpp"
#include "layers/kinds.hpp"

namespace fusemlp {
namespace {

// Gives each row of a pass its dropout mask. The masks are not stored, but computed again when
// needed.
template <class T>
class DropoutMasks {
 public:
  DropoutMasks(const StageSpec& spec, Index stage, const Pass& pass)
      : key_(draw(pass.dropout_key, stage)), first_row_(pass.first_row) {
    const double rate = spec.settings[0] * (pass.is_training ? pass.dropout_factor : 1);
    const bool rescales = spec.settings[1] != 0;
    if (pass.is_training) threshold_ = static_cast<std::uint32_t>(rate * 0x1p32);
    if (pass.is_training && rescales) kept_ = static_cast<T>(1 / (1 - rate));
    if (!pass.is_training && !rescales) kept_ = static_cast<T>(1 - rate);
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
  explicit Dropout(const StageContext<T>& context) : Stage<T>(context), index_(context.index) {
    out_.sparse.added = in_.sparse.added;
  }

  void forward(const Pass& pass, const Slice& slice, Workspace<T>& /*workspace*/) override {
    if (!in_.is_sparse) return apply(pass, slice.rows, in_.value, out_.value);
    for (Index row = slice.rows.begin; row < slice.rows.end; ++row) {
      apply_to_entries(pass, row, in_.sparse.rows[row].values,
                       out_.sparse.start_row(in_.sparse, row));
    }
  }

  void backward(const Pass& pass, const Slice& slice, Workspace<T>& /*workspace*/) override {
    if (!in_.is_sparse) return apply(pass, slice.rows, out_.gradient, in_.gradient);
    for (Index row = slice.rows.begin; row < slice.rows.end; ++row) {
      apply_to_entries(pass, row, out_.sparse.gradients_of(row), in_.sparse.gradients_of(row));
    }
  }

  void tangent(const Pass& pass, Range rows, Workspace<T>& /*workspace*/) override {
    apply(pass, rows, in_.gradient, out_.gradient);
  }

 private:
  void apply_to_entries(const Pass& pass, Index row, const T* from, T* to) const {
    const DropoutRow<T> mask = DropoutMasks<T>(this->spec_, index_, pass).row(row);
    const SparseRow<T>& entries = in_.sparse.rows[row];
    for (Index i = 0; i < entries.count; ++i) to[i] = from[i] * mask.factor(entries.columns[i]);
  }

  void apply(const Pass& pass, Range rows, Matrix<T> from, Matrix<T> to) const {
    const DropoutMasks<T> masks(this->spec_, index_, pass);
    const auto lines = static_cast<int>(ceil_div(in_.width, kLineItems<T>));
    for (Index row = rows.begin; row < rows.end; ++row) {
      const DropoutRow<T> mask = masks.row(this->terms_ == 1 ? row : row / this->terms_);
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

}  // namespace

constinit const StageKind kinds::kDropout =
    StageKind::of<Dropout>("dropout", StageKind::Sparse::kKeepsSparse);

}  // namespace fusemlp
