// The linear stages of a network of Taylor polynomials: its two ends, and two that lie between.
#include "layers/taylor_stage.hpp"

namespace fusemlp {
namespace {

// Turns each row x of its input into the polynomial x + dx.
template <class T>
class Seed : public TaylorStage<T, Seed<T>> {
  using Stage<T>::in_;
  using Stage<T>::out_;
  using Stage<T>::terms_;

 public:
  // The terms after the value are the same for every point, so they are written once.
  explicit Seed(const StageContext<T>& context) : TaylorStage<T, Seed>(context) {
    for (Index row = 0; row < context.rows; ++row) {
      const MultiIndex& inputs = context.taylor[row % terms_].inputs;
      if (inputs.size() == 1) *out_.value.at(row, inputs[0]) = 1;
    }
  }

  void forward_point(Index first) {
    copy_rows(in_.value.from(first / terms_, 0), {0, 1}, in_.width, out_.value.from(first, 0));
  }

  void backward_point(Index first) {
    copy_rows(out_.gradient.from(first, 0), {0, 1}, in_.width,
              in_.gradient.from(first / terms_, 0));
  }

  [[nodiscard]] Index cycles() const override { return 0; }
};

// Gives one row of derivatives for each point. Its settings have three numbers for each of those:
// a term, a column, and the factor from that coefficient to the derivative.
template <class T>
class Collect : public TaylorStage<T, Collect<T>> {
  using Stage<T>::in_;
  using Stage<T>::out_;
  using Stage<T>::terms_;

 public:
  explicit Collect(const StageContext<T>& context) : TaylorStage<T, Collect>(context) {
    const std::vector<double>& settings = context.spec.settings;
    for (std::size_t at = 0; at < settings.size(); at += 3) {
      const auto term = static_cast<Index>(settings[at]);
      const auto column = static_cast<Index>(settings[at + 1]);
      sources_.push_back({term * in_.value.stride + column, static_cast<T>(settings[at + 2])});
    }
  }

  void forward_point(Index first) {
    T* to = out_.value.at(first / terms_);
    for (const auto [place, factor] : sources_) *to++ = *in_.value.at(first, place) * factor;
  }

  void backward_point(Index first) {
    this->for_each_term(in_.width, [&](Index term, Index column) {
      store(in_.gradient.at(first + term, column), Vec<T>(0));
    });
    const T* from = out_.gradient.at(first / terms_);
    for (const auto [place, factor] : sources_) *in_.gradient.at(first, place) += *from++ * factor;
  }

 private:
  struct Coefficient {
    Index place;
    T factor;
  };
  std::vector<Coefficient> sources_;
};

// Keeps some adjacent columns. Its one setting is the first of them.
template <class T>
class Columns : public TaylorStage<T, Columns<T>> {
  using Stage<T>::in_;
  using Stage<T>::out_;
  using Stage<T>::terms_;

 public:
  explicit Columns(const StageContext<T>& context)
      : TaylorStage<T, Columns>(context), begin_(static_cast<Index>(context.spec.settings.at(0))) {}

  void forward_point(Index first) {
    for (Index row = first; row < first + terms_; ++row)
      std::copy_n(in_.value.at(row, begin_), out_.width, out_.value.at(row));
  }

  void backward_point(Index first) {
    std::fill(in_.gradient.at(first), in_.gradient.at(first + terms_), T{0});
    for (Index row = first; row < first + terms_; ++row)
      std::copy_n(out_.gradient.at(row), out_.width, in_.gradient.at(row, begin_));
  }

 private:
  Index begin_;
};

// Standardises by a BatchNorm's running statistics. Tensors: the mean and the variance. Its one
// setting is epsilon.
template <class T>
class Standardize : public TaylorStage<T, Standardize<T>> {
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit Standardize(const StageContext<T>& context)
      : TaylorStage<T, Standardize>(context),
        mean_(context.tensor(0).data),
        variance_(context.tensor(1).data),
        epsilon_(static_cast<T>(context.spec.settings.at(0))) {}

  void forward_point(Index first) { scale(first, in_.value, mean_, out_.value); }
  void backward_point(Index first) { scale(first, out_.gradient, nullptr, in_.gradient); }

 private:
  void scale(Index first, Matrix<T> from, const T* mean, Matrix<T> to) const {
    for (Index column = 0; column < in_.width; column += kLanes<T>) {
      const Vec<T> inverse = 1 / sqrt(abs(load(variance_ + column)) + epsilon_);
      for (Index row = first; row < first + this->terms_; ++row) {
        Vec<T> x = load(from.at(row, column));
        if (row == first && mean != nullptr) x -= load(mean + column);
        store(to.at(row, column), x * inverse);
      }
    }
  }

  const T* mean_;
  const T* variance_;
  T epsilon_;
};

}  // namespace

constinit const StageKind kinds::kTaylorSeed = StageKind::of<Seed>("taylor_seed");
constinit const StageKind kinds::kTaylorCollect = StageKind::of<Collect>("taylor_collect");
constinit const StageKind kinds::kTaylorColumns = StageKind::of<Columns>("taylor_columns");
constinit const StageKind kinds::kTaylorStandardize =
    StageKind::of<Standardize>("taylor_standardize");

}  // namespace fusemlp
