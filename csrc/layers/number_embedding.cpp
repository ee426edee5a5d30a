// For each of the first columns x, appends a learned linear map of the features f(a x + b), where f
// is the stage's activation. Tensors: a and b, with a row for each column; the maps, with a row for
// each appended value.
#include "base/sums.hpp"
#include "kernels/activations.hpp"
#include "layers/embedding.hpp"
#include "layers/kinds.hpp"

namespace fusemlp {
namespace {

template <class T>
class NumberEmbedding : public Embedding<T> {
  using Stage<T>::spec_;

 public:
  explicit NumberEmbedding(const StageContext<T>& context)
      : Embedding<T>(context, {0, context.spec.tensors.at(0).rows}, context.in.width),
        columns_(spec_.tensors[0].rows),
        size_(spec_.tensors.at(2).rows / columns_),
        span_(vectors_for<T>(spec_.tensors[0].columns) * kLanes<T>),
        needs_slopes_(context.in.has_gradient || !spec_.tensors[0].is_frozen ||
                      !spec_.tensors[1].is_frozen),
        learns_(spec_.learns()),
        rates_(context.tensor(0)),
        offsets_(context.tensor(1)),
        maps_(context.tensor(2)),
        values_(context.rows, columns_ * span_),
        slopes_(context.rows, columns_ * span_) {
    if (spec_.activation == Sin::name) {
      expand_ = &NumberEmbedding::expand<Sin>;
    } else if (spec_.activation != HardTanh::name) {
      throw_unknown_name(spec_.activation);
    }
  }

  void update(Index rows, const Updater<T>& updater, Rank rank, Partition /*partition*/,
              Workspace<T>& /*workspace*/) override {
    const std::vector<Tensor>& tensors = spec_.tensors;
    const std::array targets{updater.for_tensor(tensors[0]), updater.for_tensor(tensors[1]),
                             updater.for_tensor(tensors[2])};
    const Range mine = rank.part_of({0, columns_});
    for (Index column = mine.begin; column < mine.end; ++column) {
      for (Index k = 0; k < span_; k += kLanes<T>) {
        // Applies the sum over the rows of factor(row) times a vector of `terms`.
        const auto apply = [&](int tensor, Index place, Matrix<T> terms, const auto& factor) {
          if (tensors[tensor].is_frozen) return;
          std::array<T, kLanes<T>> sums;
          store(sums.data(), sum_terms<Vec<T>>(rows, [&](Index row) {
                  return load(terms.at(row, column * span_ + k)) * factor(row);
                }));
          targets[tensor].epilogue()({{sums.data(), 0}, {place, place + 1}, {k, k + 1}});
        };
        apply(0, column, slopes_, [&](Index row) { return this->source(row, column); });
        apply(1, column, slopes_, [](Index /*row*/) { return T{1}; });
        for (Index map = column * size_; map < (column + 1) * size_; ++map) {
          apply(2, map, values_, [&](Index row) { return this->embedded_gradient().at(row)[map]; });
        }
      }
    }
  }

  [[nodiscard]] Index cycles() const override {
    return columns_ * (machine::kSmoothVector * span_ / kLanes<T> + machine::kPlainVector * size_);
  }

 private:
  void embed(Index row, T* to) override {
    (this->*expand_)(row);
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

  // If the stage learns, this also overwrites the slopes with the gradients by a x + b.
  void differentiate(Index row, T* to) override {
    const T* gradient = this->embedded_gradient().at(row);
    for (Index column = 0; needs_slopes_ && column < columns_; ++column) {
      Vec<T> by_input(0);
      for (Index k = 0; k < span_; k += kLanes<T>) {
        Vec<T> sum(0);
        for (Index map = column * size_; map < (column + 1) * size_; ++map) {
          sum = fma(Vec<T>(gradient[map]), load(maps_.at(map, k)), sum);
        }
        T* slope = slopes_.at(row, column * span_ + k);
        sum *= load(slope);
        if (learns_) store(slope, sum);
        by_input = fma(sum, load(rates_.at(column, k)), by_input);
      }
      if (to != nullptr) to[column] += reduce_add(by_input);
    }
  }

  T tangent_of(Index row, Index map, const T* changes) const override {
    const Index column = map / size_;
    Vec<T> sum(0);
    for (Index k = 0; k < span_; k += kLanes<T>) {
      const Vec<T> slope = load(slopes_.at(row, column * span_ + k)) * load(rates_.at(column, k));
      sum = fma(slope, load(maps_.at(map, k)), sum);
    }
    return reduce_add(sum) * changes[column];
  }

  // Both activations are zero at zero, so the padding stays zero.
  template <class Activation>
  [[gnu::flatten]] void expand(Index row) {
    for (Index column = 0; column < columns_; ++column) {
      const Vec<T> x(this->source(row, column));
      for (Index k = 0; k < span_; k += kLanes<T>) {
        const Vec<T> angle = fma(x, load(rates_.at(column, k)), load(offsets_.at(column, k)));
        const auto [value, slope] = Activation::apply(angle, Vec<T>(0));
        store(values_.at(row, column * span_ + k), value);
        store(slopes_.at(row, column * span_ + k), slope);
      }
    }
  }

  Index columns_;
  Index size_;
  // This is the number of features of a column, padded to whole vectors.
  Index span_;
  bool needs_slopes_;
  bool learns_;
  Matrix<T> rates_;
  Matrix<T> offsets_;
  Matrix<T> maps_;
  Buffer<T> values_;
  Buffer<T> slopes_;
  void (NumberEmbedding::*expand_)(Index) = &NumberEmbedding::expand<HardTanh>;
};

}  // namespace

constinit const StageKind kinds::kNumberEmbedding =
    StageKind::of<NumberEmbedding>("number_embedding", StageKind::Sparse::kKeepsSparse);

}  // namespace fusemlp
