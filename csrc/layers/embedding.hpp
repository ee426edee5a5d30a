// The base of the stages that turn some columns of a table into learned vectors.
#pragma once

#include "kernels/vector.hpp"
#include "layers/stage.hpp"

namespace fusemlp {

// The output is the input's first `kept` columns, and then the values that the stage embeds from
// the columns that it reads. A sparse batch stays sparse, and a subclass sees dense copies of what
// it reads.
template <class T>
class Embedding : public Stage<T> {
 public:
  void forward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) final {
    for (Index row = slice.rows.begin; row < slice.rows.end; ++row) {
      if (!in_.is_sparse) {
        std::copy_n(in_.value.at(row), kept_, out_.value.at(row));
        embed(row, embedded_.at(row));
        continue;
      }
      const SparseRow<T>& entries = in_.sparse.rows[row];
      const Index kept = entries.first_from(kept_);
      entries.scatter(read_, source_.at(row));
      embed(row, std::copy_n(entries.values, kept, out_.sparse.start_row(in_.sparse, row)));
      std::int32_t* columns = out_.sparse.columns.data + out_.sparse.places[row];
      std::copy_n(entries.columns, kept, columns);
      for (Index i = 0; i < embedded_width(); ++i)
        columns[kept + i] = static_cast<std::int32_t>(kept_ + i);
      out_.sparse.rows[row].columns = columns;
      out_.sparse.rows[row].count = kept + embedded_width();
    }
  }

  void backward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) final {
    for (Index row = slice.rows.begin; row < slice.rows.end; ++row) {
      if (in_.is_sparse) {
        backward_to_entries(row);
      } else if (in_.has_gradient) {
        T* to = in_.gradient.at(row);
        std::fill(std::copy_n(out_.gradient.at(row), kept_, to), to + in_.gradient.stride, T{0});
        differentiate(row, read_.end > in_.first_with_gradient ? to + read_.begin : nullptr);
      } else {
        differentiate(row, nullptr);
      }
    }
  }

  void tangent(const Pass& /*pass*/, Range rows, Workspace<T>& /*workspace*/) final {
    for (Index row = rows.begin; row < rows.end; ++row) {
      T* to = std::copy_n(in_.gradient.at(row), kept_, out_.gradient.at(row));
      for (Index i = 0; i < embedded_width(); ++i)
        to[i] = tangent_of(row, i, in_.gradient.at(row, read_.begin));
    }
  }

 protected:
  using Stage<T>::in_;
  using Stage<T>::out_;

  Embedding(const StageContext<T>& context, Range read, Index kept)
      : Stage<T>(context),
        read_(read),
        kept_(kept),
        copies_(in_.is_sparse ? context.rows : 0, 2 * read.size() + embedded_width()),
        source_(in_.is_sparse ? copies_ : in_.value.from(0, read.begin)),
        embedded_(out_.value.from(0, kept)),
        embedded_gradient_(in_.is_sparse ? copies_.from(0, 2 * read.size())
                                         : out_.gradient.from(0, kept)) {
    out_.sparse.added = in_.sparse.added + embedded_width();
    out_.first_with_gradient = in_.has_gradient ? std::min(in_.first_with_gradient, kept) : kept;
  }

  // Writes the embedded values of a row.
  virtual void embed(Index row, T* to) = 0;
  // Adds the gradient by the columns that it reads to `to`, unless that is null.
  virtual void differentiate(Index /*row*/, T* /*to*/) {}
  // Returns the change of one embedded value, for these changes of the columns that the stage
  // reads.
  virtual T tangent_of(Index /*row*/, Index /*value*/, const T* /*changes*/) const { return 0; }

  [[nodiscard]] T source(Index row, Index column) const { return *source_.at(row, column); }
  [[nodiscard]] const T* source_row(Index row) const { return source_.at(row); }
  [[nodiscard]] Matrix<T> embedded_gradient() const { return embedded_gradient_; }

 private:
  [[nodiscard]] Index embedded_width() const { return out_.width - kept_; }

  void backward_to_entries(Index row) {
    const SparseRow<T>& entries = in_.sparse.rows[row];
    const Index kept = entries.first_from(kept_);
    const T* gradients = out_.sparse.gradients_of(row);
    std::copy_n(gradients + kept, embedded_width(), embedded_gradient_.at(row));
    T* by_source = copies_.at(row, read_.size());
    std::fill_n(by_source, read_.size(), T{0});
    differentiate(row, by_source);
    for (Index i = 0; in_.has_gradient && i < entries.count; ++i) {
      const Index column = entries.columns[i] - read_.begin;
      const T added = column >= 0 && column < read_.size() ? by_source[column] : 0;
      in_.sparse.gradients_of(row)[i] = (i < kept ? gradients[i] : 0) + added;
    }
  }

  Range read_;
  Index kept_;
  // For a sparse row, this holds the columns that are read, their gradient, and the gradient by the
  // embedded values.
  Buffer<T> copies_;
  Matrix<T> source_;
  Matrix<T> embedded_;
  Matrix<T> embedded_gradient_;
};

}  // namespace fusemlp
