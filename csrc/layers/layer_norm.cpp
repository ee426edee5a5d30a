// Layer normalisation (Ba, Kiros and Hinton, 2016). Tensors: gain, shift. Settings: epsilon.
//
// Without a shift it is RMSNorm (Zhang and Sennrich, 2019), which takes each row's mean to be zero.
#include "layers/kinds.hpp"
#include "layers/vector_update.hpp"

namespace fusemlp {
namespace {

template <class T>
class LayerNorm : public Stage<T> {
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit LayerNorm(const StageContext<T>& context)
      : Stage<T>(context),
        gain_(context.tensor(0).data),
        centres_(context.spec.tensors.size() > 1),
        zeros_(centres_ ? 0 : in_.width),
        shift_(centres_ ? context.tensor(1).data : zeros_.data),
        epsilon_(static_cast<T>(context.spec.settings.at(0))),
        standard_(context.rows, in_.width),
        inverse_(context.rows, 2) {}

  // Each statistic has its own loop over the rows, so that their long latencies overlap.
  [[gnu::flatten]] void forward(const Pass& /*pass*/, const Slice& slice,
                                Workspace<T>& /*workspace*/) override {
    const Index width = in_.width;
    for (Index row = slice.rows.begin; row < slice.rows.end; ++row) {
      *inverse_.at(row) = offset_of([&](Index column) { return load(in_.value.at(row, column)); });
    }
    for (Index row = slice.rows.begin; row < slice.rows.end; ++row) {
      const T variance = centre(row, in_.value.at(row), *inverse_.at(row));
      *inverse_.at(row, 0) = *inverse_.at(row, 1) = 1 / std::sqrt(variance + epsilon_);
      if (!std::isfinite(variance)) centre_huge(row);
    }
    const T* gain = gain_;
    const T* shift = shift_;
    for (Index row = slice.rows.begin; row < slice.rows.end; ++row) {
      const T inverse = *inverse_.at(row);
      T* standard = standard_.at(row);
      T* to = out_.value.at(row);
      for (Index at = 0; at < width; at += kLanes<T>) {
        const Vec<T> x = load(standard + at) * inverse;
        store(standard + at, x);
        store(to + at, fma(x, load(gain + at), load(shift + at)));
      }
    }
  }

  // If the stage learns, this overwrites the standardised input with the terms of the gain's
  // gradient.
  [[gnu::flatten]] void backward(const Pass& /*pass*/, const Slice& slice,
                                 Workspace<T>& /*workspace*/) override {
    const Index learning_width = this->spec_.learns() ? in_.width : 0;
    const T* gain = gain_;
    for (Index row = slice.rows.begin; row < slice.rows.end; ++row) {
      T* standard = standard_.at(row);
      const T* gradient = out_.gradient.at(row);
      if (in_.has_gradient) {
        multiply_by_jacobian(
            row, [=](Index at) { return load(gradient + at) * load(gain + at); },
            in_.gradient.at(row));
      }
      for (Index at = 0; at < learning_width; at += kLanes<T>) {
        store(standard + at, load(standard + at) * load(gradient + at));
      }
    }
  }

  void tangent(const Pass& /*pass*/, Range rows, Workspace<T>& /*workspace*/) override {
    for (Index row = rows.begin; row < rows.end; ++row) {
      T* to = out_.gradient.at(row);
      multiply_by_jacobian(row, [&](Index at) { return load(in_.gradient.at(row, at)); }, to);
      for (Index at = 0; at < in_.width; at += kLanes<T>)
        store(to + at, load(to + at) * load(gain_ + at));
    }
  }

  void update(Index rows, const Updater<T>& updater, Rank rank, Partition /*partition*/,
              Workspace<T>& /*workspace*/) override {
    update_vector<T>(this->spec_.tensors[0], standard_, rows, updater, rank);
    if (centres_) update_vector<T>(this->spec_.tensors[1], out_.gradient, rows, updater, rank);
  }

  [[nodiscard]] Index cycles() const override {
    return 2 * machine::kRowReduction + 3 * machine::kCheapVector * vectors_for<T>(in_.width);
  }

 private:
  template <class Term>
  [[nodiscard]] T mean(const Term& term) const {
    const auto vector = [&](Index i) { return term(i * kLanes<T>); };
    return reduce_add(sum_terms<Vec<T>>(vectors_for<T>(in_.width), vector)) /
           static_cast<T>(in_.width);
  }

  template <class Term>
  [[nodiscard]] T offset_of(const Term& term) const {
    return centres_ ? mean(term) : 0;
  }

  // Computes (g - mean(g) - s mean(g s)) / deviation, where s is the standardised input. The
  // Jacobian is symmetric, so this serves both directions.
  template <class Term>
  void multiply_by_jacobian(Index row, const Term& g, T* to) const {
    const T* standard = standard_.at(row);
    const Vec<T> offset(offset_of(g));
    const Vec<T> projection(mean([&](Index at) { return g(at) * load(standard + at); }));
    const Vec<T> inverse(*inverse_.at(row, 1));
    const Index width = in_.width;
    for (Index at = 0; at < width; at += kLanes<T>) {
      const Vec<T> result = fnma(load(standard + at), projection, g(at) - offset) * inverse;
      store(to + at, first_lanes(result, width - at));
    }
  }

  // Stores the values less their mean, and returns their variance.
  T centre(Index row, const T* values, T average) {
    return mean([=, width = in_.width, to = standard_.at(row)](Index column) {
      const Vec<T> x = first_lanes(load(values + column) - average, width - column);
      store(to + column, x);
      return x * x;
    });
  }

  // A row whose squares overflow is first scaled down by a power of two.
  [[gnu::noinline]] void centre_huge(Index row) {
    const T scale = std::ldexp(T{1}, -std::numeric_limits<T>::max_exponent * 5 / 8);
    T* scaled = standard_.at(row);
    for (Index column = 0; column < in_.width; column += kLanes<T>)
      store(scaled + column, load(in_.value.at(row, column)) * scale);
    const T average = offset_of([&](Index column) { return load(scaled + column); });
    const T variance = centre(row, scaled, average);
    *inverse_.at(row, 0) = 1 / std::sqrt(variance + std::numeric_limits<T>::min());
    *inverse_.at(row, 1) = *inverse_.at(row, 0) * scale;
  }

  const T* gain_;
  bool centres_;
  Buffer<T> zeros_;
  const T* shift_;
  T epsilon_;
  Buffer<T> standard_;
  // Each row has two inverse standard deviations: of its values as they were centred, which
  // centre_huge() scales, and as they were given.
  Buffer<T> inverse_;
};

}  // namespace

constinit const StageKind kinds::kLayerNorm = StageKind::of<LayerNorm>("layer_norm");
constinit const StageKind kinds::kRmsNorm = StageKind::of<LayerNorm>("rms_norm");

}  // namespace fusemlp
