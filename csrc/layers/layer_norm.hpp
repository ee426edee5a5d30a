// Layer normalisation (Ba, Kiros and Hinton, 2016). Tensors: gain, shift. Settings: epsilon.
#pragma once

#include "layers/stage.hpp"

namespace fusemlp {

template <class T>
class LayerNorm : public Stage<T> {
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit LayerNorm(const Site<T>& site)
      : Stage<T>(site),
        gain_(site.tensor(0).data),
        shift_(site.tensor(1).data),
        epsilon_(static_cast<T>(site.spec.settings.at(0))),
        standard_(site.rows, in_.width),
        inverse_(site.rows, 1) {}

  // Each statistic has its own loop over the rows, so that their long latencies overlap.
  void forward(const Step& /*step*/, const Share& share, Workspace<T>& /*workspace*/) override {
    const Index width = in_.width;
    for (Index row = share.rows.begin; row < share.rows.end; ++row) {
      *inverse_.at(row) = mean([&](Index column) { return load(in_.value.at(row, column)); });
    }
    for (Index row = share.rows.begin; row < share.rows.end; ++row) {
      const Vec<T> centre(*inverse_.at(row));
      const T variance = mean([&](Index column) {
        const Vec<T> x = first_lanes(load(in_.value.at(row, column)) - centre, width - column);
        store(standard_.at(row, column), x);
        return x * x;
      });
      // An overflow must not pass for a row of zeros.
      *inverse_.at(row) = 1 / std::sqrt(variance + epsilon_) + (variance - variance);
    }
    for_each_vector<T>(share.rows, width, [&](Index row, Index column) {
      const Vec<T> x = load(standard_.at(row, column)) * *inverse_.at(row);
      store(standard_.at(row, column), x);
      store(out_.value.at(row, column), fma(x, load(gain_ + column), load(shift_ + column)));
    });
  }

  // With s the standardised input and g = gain * gradient: (g - mean(g) - s mean(g s)) / deviation.
  // Leaves the terms of the gain's gradient in the place of s.
  void backward(const Step& /*step*/, const Share& share, Workspace<T>& /*workspace*/) override {
    for (Index row = share.rows.begin; row < share.rows.end; ++row) {
      T* standard = standard_.at(row);
      const T* gradient = out_.gradient.at(row);
      const auto scaled = [&](Index at) { return load(gradient + at) * load(gain_ + at); };
      const Vec<T> offset(mean(scaled));
      const Vec<T> tilt(mean([&](Index at) { return scaled(at) * load(standard + at); }));
      const Vec<T> inverse(*inverse_.at(row));
      for (Index column = 0; column < in_.width; column += kLanes<T>) {
        const Vec<T> x = load(standard + column);
        if (in_.has_gradient) {
          const Vec<T> back = fnma(x, tilt, scaled(column) - offset) * inverse;
          store(in_.gradient.at(row, column), first_lanes(back, in_.width - column));
        }
        store(standard + column, x * load(gradient + column));
      }
    }
  }

  void update(Range rows, const Updater<T>& updater, Member member, Cut /*cut*/,
              Workspace<T>& /*workspace*/) override {
    this->update_vector(0, standard_, rows, updater, member);
    this->update_vector(1, out_.gradient, rows, updater, member);
  }

  [[nodiscard]] Index cycles() const override { return 30 + 6 * vectors_for<T>(in_.width); }

 private:
  template <class Term>
  [[nodiscard]] T mean(const Term& term) const {
    const auto vector = [&](Index i) { return term(i * kLanes<T>); };
    return reduce_add(sum_terms<Vec<T>>(vectors_for<T>(in_.width), vector)) /
           static_cast<T>(in_.width);
  }

  const T* gain_;
  const T* shift_;
  T epsilon_;
  Buffer<T> standard_;
  Buffer<T> inverse_;  // 1 / each row's standard deviation
};

}  // namespace fusemlp
