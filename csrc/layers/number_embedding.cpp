// For each of the first columns x, appends a learned linear map of the features f(a x + b), where f
// is the stage's activation. Tensors: a and b, with a row for each column; the maps, with a row for
// each appended value.
#include "base/sums.hpp"
#include "kernels/activations.hpp"
#include "kernels/taylor.hpp"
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
        function_(spec_.activation, 0, context.taylor),
        rates_(context.tensor(0)),
        offsets_(context.tensor(1)),
        maps_(context.tensor(2)),
        values_(context.rows, columns_ * span_),
        slopes_(context.rows, columns_ * span_),
        own_by_angle_(this->terms_ > 1 && learns_ ? context.rows : 0, columns_ * span_),
        by_angle_(this->terms_ > 1 ? own_by_angle_ : slopes_) {
    if (this->terms_ > 1) {
      expand_ = &NumberEmbedding::expand_polynomial;
    } else if (spec_.activation == Sin::name) {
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
    sum_gradient({0, rows}, rank.part_of({0, columns_}),
                 [&](int tensor, Index place, Index k, T* sums) {
                   targets[tensor].epilogue()({{sums, 0}, {place, place + 1}, {k, k + 1}});
                 });
  }

  void pack_gradient(Range rows, const PackedGradient<T>& to) const override {
    sum_gradient(rows, {0, columns_}, [&](int which, Index place, Index k, const T* sums) {
      const Tensor& tensor = spec_.tensors[which];
      std::copy_n(sums, std::min(kLanes<T>, tensor.columns - k), to.of(tensor).at(place, k));
    });
  }

  [[nodiscard]] Index cycles() const override {
    return columns_ * (machine::kSmoothVector * span_ / kLanes<T> + machine::kPlainVector * size_);
  }

 private:
  // Sums the gradient of some columns' tensors over some rows. It calls put(tensor, its row, its
  // column, sums) with each vector.
  template <class Put>
  void sum_gradient(Range rows, Range columns, const Put& put) const {
    for (Index column = columns.begin; column < columns.end; ++column) {
      for (Index k = 0; k < span_; k += kLanes<T>) {
        // Puts the sum over the rows of factor(row) times a vector of `terms`.
        const auto sum = [&](int tensor, Index place, Matrix<T> terms, const auto& factor) {
          if (spec_.tensors[tensor].is_frozen) return;
          std::array<T, kLanes<T>> sums;
          store(sums.data(), sum_terms<Vec<T>>(rows.size(), [&](Index i) {
                  return load(terms.at(rows.begin + i, column * span_ + k)) *
                         factor(rows.begin + i);
                }));
          put(tensor, place, k, sums.data());
        };
        sum(0, column, by_angle_, [&](Index row) { return this->source(row, column); });
        sum(1, column, by_angle_, [&](Index row) { return T(row == this->value_row(row)); });
        for (Index map = column * size_; map < (column + 1) * size_; ++map) {
          sum(2, map, values_, [&](Index row) { return this->embedded_gradient().at(row)[map]; });
        }
      }
    }
  }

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

  // If the stage learns, this also stores the gradients by a x + b.
  void differentiate(Index row, T* to) override {
    const Index first = this->value_row(row);
    const std::span pairs = this->taylor_[row - first].transposed;
    for (Index column = 0; needs_slopes_ && column < columns_; ++column) {
      Vec<T> by_input(0);
      for (Index k = 0; k < span_; k += kLanes<T>) {
        const auto by_feature = [&](Index term) {
          const T* gradient = this->embedded_gradient().at(first + term);
          Vec<T> sum(0);
          for (Index map = column * size_; map < (column + 1) * size_; ++map)
            sum = fma(Vec<T>(gradient[map]), load(maps_.at(map, k)), sum);
          return sum;
        };
        const Index at = column * span_ + k;
        const Vec<T> sum = sum_of_products(pairs, by_feature, terms_at<T>(slopes_, first, at));
        if (learns_) store(by_angle_.at(row, at), sum);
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

  // At a point's first row, this finds the features of all its rows.
  void expand_polynomial(Index row) {
    for (Index column = 0; row == this->value_row(row) && column < columns_; ++column) {
      const auto angle = [&](Index own, Index k, bool is_value) {
        return fma(Vec<T>(this->source(own, column)), load(rates_.at(column, k)),
                   is_value ? load(offsets_.at(column, k)) : Vec<T>(0));
      };
      function_.apply({row, row + this->terms_}, span_, angle,
                      [&](Index own, Index k, bool, Vec<T> value, Vec<T> slope) {
                        store(values_.at(own, column * span_ + k), value);
                        store(slopes_.at(own, column * span_ + k), slope);
                      });
    }
  }

  Index columns_;
  Index size_;
  // This is the number of features of a column, padded to whole vectors.
  Index span_;
  bool needs_slopes_;
  bool learns_;
  TaylorFunction<T> function_;
  Matrix<T> rates_;
  Matrix<T> offsets_;
  Matrix<T> maps_;
  Buffer<T> values_;
  Buffer<T> slopes_;
  Buffer<T> own_by_angle_;
  // Without derivatives, each gradient by a x + b overwrites its slope.
  Matrix<T> by_angle_;
  void (NumberEmbedding::*expand_)(Index) = &NumberEmbedding::expand<HardTanh>;
};

}  // namespace

constinit const StageKind kinds::kNumberEmbedding =
    StageKind::of<NumberEmbedding>("number_embedding", StageKind::Sparse::kKeepsSparse);

}  // namespace fusemlp
