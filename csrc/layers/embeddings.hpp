// Stages that work on each column of a table by itself.
#pragma once

#include <deque>

#include "kernels/activations.hpp"
#include "layers/stage.hpp"

namespace fusemlp {

// Multiplies each column by a learned number. Tensors: the scales.
template <class T>
class Scale : public Stage<T> {
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit Scale(const Site<T>& site)
      : Stage<T>(site), scales_(site.tensor(0).data), terms_(site.backward_rows(), in_.width) {}

  void forward(const Step& /*step*/, const Share& share, Workspace<T>& /*workspace*/) override {
    for_each_vector<T>(share.rows, in_.width, [&](Index row, Index column) {
      store(out_.value.at(row, column), load(in_.value.at(row, column)) * load(scales_ + column));
    });
  }

  void backward(const Step& /*step*/, const Share& share, Workspace<T>& /*workspace*/) override {
    for_each_vector<T>(share.rows, in_.width, [&](Index row, Index column) {
      const Vec<T> gradient = load(out_.gradient.at(row, column));
      store(terms_.at(row, column), gradient * load(in_.value.at(row, column)));
      if (in_.has_gradient) store(in_.gradient.at(row, column), gradient * load(scales_ + column));
    });
  }

  void update(Range rows, const Updater<T>& updater, Member member, Cut /*cut*/,
              Workspace<T>& /*workspace*/) override {
    this->update_vector(0, terms_, rows, updater, member);
  }

 private:
  const T* scales_;
  Buffer<T> terms_;
};

// Replaces the last columns, which hold category codes, by learned vectors. Any other value than a
// code gives zeros. Tensors: a table for each of those columns, with a row for each code.
template <class T>
class CategoryEmbedding : public Stage<T> {
  using Stage<T>::spec_;
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit CategoryEmbedding(const Site<T>& site)
      : Stage<T>(site), kept_(in_.width - std::ssize(spec_.tensors)) {
    Index place = kept_;
    for (const Tensor& tensor : spec_.tensors) {
      const Index column = kept_ + std::ssize(tables_);
      tables_.emplace_back(tensor, site.parameters, column, place, out_.has_gradient);
      place += tensor.columns;
    }
  }

  void forward(const Step& /*step*/, const Share& share, Workspace<T>& /*workspace*/) override {
    for (Index row = share.rows.begin; row < share.rows.end; ++row) {
      std::copy_n(in_.value.at(row), kept_, out_.value.at(row));
      for (const Table& table : tables_) {
        const Index code = code_at(row, table);
        T* to = out_.value.at(row, table.place);
        for (Index i = 0; i < table.tensor.columns; ++i) {
          to[i] = code < 0 ? 0 : *table.vectors.at(code, i);
        }
      }
    }
  }

  void backward(const Step& /*step*/, const Share& share, Workspace<T>& /*workspace*/) override {
    for (Index row = share.rows.begin; in_.has_gradient && row < share.rows.end; ++row) {
      std::copy_n(out_.gradient.at(row), kept_, in_.gradient.at(row));
    }
  }

  void update(Range rows, const Updater<T>& updater, Member member, Cut /*cut*/,
              Workspace<T>& /*workspace*/) override {
    const Range mine = share_of(member, {0, std::ssize(tables_)}).rows;
    for (Index which = mine.begin; which < mine.end; ++which) {
      const Table& table = tables_[which];
      const Tensor& tensor = table.tensor;
      std::fill(table.sums.data, table.sums.at(tensor.rows), T{0});
      for (Index row = rows.begin; row < rows.end; ++row) {
        const Index code = code_at(row, table);
        for (Index i = 0; code >= 0 && i < tensor.columns; i += kLanes<T>) {
          const Vec<T> term = load(out_.gradient.at(row, table.place + i));
          T* sum = table.sums.at(code, i);
          store(sum, load(sum) + first_lanes(term, tensor.columns - i));
        }
      }
      const UpdateTarget<T> target = updater.target(tensor);
      updater.deferred(target)({table.sums, {0, tensor.rows}, {0, tensor.columns}});
    }
  }

  [[nodiscard]] Index cycles() const override { return 10 * std::ssize(tables_); }

 private:
  struct Table {
    Table(const Tensor& tensor, T* parameters, Index column, Index place, bool learns)
        : tensor(tensor),
          vectors(tensor.in(parameters)),
          column(column),
          place(place),
          sums(learns ? tensor.rows : 0, tensor.columns) {}

    const Tensor& tensor;
    Matrix<T> vectors;
    Index column;  // of the input
    Index place;   // in the output
    Buffer<T> sums;
  };

  // -1 for a value that is not a code.
  [[nodiscard]] Index code_at(Index row, const Table& table) const {
    const T value = *in_.value.at(row, table.column);
    const bool known = value >= 0 && value < static_cast<T>(table.tensor.rows);
    return known && value == std::floor(value) ? static_cast<Index>(value) : -1;
  }

  Index kept_;
  std::deque<Table> tables_;
};

// For each of the first columns x, appends a learned linear map of the features f(a x + b), where f
// is the stage's activation. Tensors: a and b, with a row for each column; the maps, with a row for
// each appended value.
template <class T>
class NumberEmbedding : public Stage<T> {
  using Stage<T>::spec_;
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit NumberEmbedding(const Site<T>& site)
      : Stage<T>(site),
        columns_(spec_.tensors.at(0).rows),
        features_(spec_.tensors[0].columns),
        size_(spec_.tensors.at(2).rows / columns_),
        span_(vectors_for<T>(features_) * kLanes<T>),
        rates_(site.tensor(0)),
        offsets_(site.tensor(1)),
        maps_(site.tensor(2)),
        values_(site.rows, columns_ * span_),
        slopes_(site.rows, columns_ * span_) {
    if (spec_.activation == Sin::name) {
      expand_ = &NumberEmbedding::expand<Sin>;
    } else if (spec_.activation != HardTanh::name) {
      throw std::invalid_argument("A number embedding is made of sines or ramps.");
    }
  }

  void forward(const Step& /*step*/, const Share& share, Workspace<T>& /*workspace*/) override {
    for (Index row = share.rows.begin; row < share.rows.end; ++row) {
      (this->*expand_)(row);
      T* to = std::copy_n(in_.value.at(row), in_.width, out_.value.at(row));
      for (Index column = 0, map = 0; column < columns_; ++column) {
        const T* values = values_.at(row, column * span_);
        for (Index i = 0; i < size_; ++i, ++map) {
          Vec<T> sum(0);
          for (Index k = 0; k < span_; k += kLanes<T>) {
            sum = fma(load(values + k), load(maps_.at(map, k)), sum);
          }
          to[map] = reduce_add(sum);
        }
      }
    }
  }

  // Turns the slopes into gradients with respect to a x + b.
  void backward(const Step& /*step*/, const Share& share, Workspace<T>& /*workspace*/) override {
    for (Index row = share.rows.begin; row < share.rows.end; ++row) {
      const T* gradient = out_.gradient.at(row);
      if (in_.has_gradient) std::copy_n(gradient, in_.width, in_.gradient.at(row));
      for (Index column = 0; column < columns_; ++column) {
        Vec<T> by_input(0);
        for (Index k = 0; k < span_; k += kLanes<T>) {
          Vec<T> sum(0);
          for (Index map = column * size_; map < (column + 1) * size_; ++map) {
            sum = fma(Vec<T>(gradient[in_.width + map]), load(maps_.at(map, k)), sum);
          }
          T* slope = slopes_.at(row, column * span_ + k);
          store(slope, sum *= load(slope));
          by_input = fma(sum, load(rates_.at(column, k)), by_input);
        }
        if (in_.has_gradient) *in_.gradient.at(row, column) += reduce_add(by_input);
      }
    }
  }

  void update(Range rows, const Updater<T>& updater, Member member, Cut /*cut*/,
              Workspace<T>& /*workspace*/) override {
    const std::array targets{updater.target(spec_.tensors[0]), updater.target(spec_.tensors[1]),
                             updater.target(spec_.tensors[2])};
    const Range mine = share_of(member, {0, columns_}).rows;
    for (Index column = mine.begin; column < mine.end; ++column) {
      for (Index k = 0; k < span_; k += kLanes<T>) {
        // Applies the sum over the rows of factor(row) times a vector of `terms`.
        const auto apply = [&](int tensor, Index place, Matrix<T> terms, const auto& factor) {
          std::array<T, kLanes<T>> sums;
          store(sums.data(), sum_terms<Vec<T>>(rows.size(), [&](Index i) {
                  return load(terms.at(rows.begin + i, column * span_ + k)) *
                         factor(rows.begin + i);
                }));
          updater.deferred(targets[tensor])({{sums.data(), 0}, {place, place + 1}, {k, k + 1}});
        };
        apply(0, column, slopes_, [&](Index row) { return *in_.value.at(row, column); });
        apply(1, column, slopes_, [](Index /*row*/) { return T{1}; });
        for (Index map = column * size_; map < (column + 1) * size_; ++map) {
          apply(2, map, values_,
                [&](Index row) { return *out_.gradient.at(row, in_.width + map); });
        }
      }
    }
  }

  [[nodiscard]] Index cycles() const override {
    return columns_ * (20 * vectors_for<T>(features_) + 3 * size_);
  }

 private:
  // Both activations are zero at zero, so the padding stays zero.
  template <class Activation>
  [[gnu::flatten]] void expand(Index row) {
    for (Index column = 0; column < columns_; ++column) {
      const Vec<T> x(*in_.value.at(row, column));
      for (Index k = 0; k < span_; k += kLanes<T>) {
        const Vec<T> angle = fma(x, load(rates_.at(column, k)), load(offsets_.at(column, k)));
        const auto [value, slope] = Activation::apply(angle, Vec<T>(0));
        store(values_.at(row, column * span_ + k), value);
        store(slopes_.at(row, column * span_ + k), slope);
      }
    }
  }

  Index columns_;
  Index features_;
  Index size_;
  Index span_;  // the features, padded to whole vectors
  Matrix<T> rates_;
  Matrix<T> offsets_;
  Matrix<T> maps_;
  Buffer<T> values_;
  Buffer<T> slopes_;
  void (NumberEmbedding::*expand_)(Index) = &NumberEmbedding::expand<HardTanh>;
};

}  // namespace fusemlp
