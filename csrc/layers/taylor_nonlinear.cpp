// The smooth stages that are not linear, for a network of Taylor polynomials.
#include "base/sums.hpp"
#include "layers/pieces.hpp"
#include "layers/taylor_stage.hpp"
#include "layers/vector_update.hpp"

namespace fusemlp {
namespace {

// Computes activation(in + b). Its tensor, if it has one, is the bias b, which belongs to the value
// alone. Its one setting is the activation's parameter.
template <class T>
class TaylorActivation : public TaylorStage<T, TaylorActivation<T>> {
  using Stage<T>::spec_;
  using Stage<T>::in_;
  using Stage<T>::out_;
  using Stage<T>::terms_;

 public:
  explicit TaylorActivation(const StageContext<T>& context)
      : TaylorStage<T, TaylorActivation>(context),
        function_(spec_.activation, static_cast<T>(spec_.settings.at(0)), context.taylor),
        zeros_(in_.width),
        bias_(spec_.tensors.empty() ? zeros_.data : context.tensor(0).data),
        slopes_(context.backward_rows(), in_.width),
        bias_terms_(in_.has_gradient ? 0 : context.backward_rows(), in_.width),
        by_argument_(in_.has_gradient ? in_.gradient : bias_terms_) {}

  void forward_point(Index first) {
    const Matrix<T> from = in_.value.from(first, 0);
    const Matrix<T> to = out_.value.from(first, 0);
    const Matrix<T> slopes = out_.has_gradient ? slopes_.from(first, 0) : Matrix<T>{};
    const auto argument = [from, bias = bias_](Index term, Index column) {
      const Vec<T> x = load(from.at(term, column));
      return term == 0 ? x + load(bias + column) : x;
    };
    const Index width = in_.width;
    function_.apply(width, argument, [=](Index term, Index column, Vec<T> value, Vec<T> slope) {
      store(to.at(term, column), term == 0 ? first_lanes(value, width - column) : value);
      if (slopes.data != nullptr) store(slopes.at(term, column), slope);
    });
  }

  void backward_point(Index first) {
    const Matrix<T> gradient = out_.gradient;
    const Matrix<T> slopes = slopes_;
    const Matrix<T> to = by_argument_;
    this->for_each_term(in_.width, [&](Index term, Index column) {
      store(to.at(first + term, column), this->back_through(term, terms_at(gradient, first, column),
                                                            terms_at(slopes, first, column)));
    });
  }

  void update(Index rows, const Updater<T>& updater, Rank rank, Partition /*partition*/,
              Workspace<T>& /*workspace*/) override {
    if (spec_.learns()) update_vector(spec_.tensors[0], value_rows(), rows / terms_, updater, rank);
  }

  void pack_gradient(Range rows, const PackedGradient<T>& to) const override {
    pack_vector(spec_.tensors[0], value_rows(), {rows.begin / terms_, rows.end / terms_}, to);
  }

  [[nodiscard]] Index cycles() const override {
    return (machine::kSmoothVector / terms_ + machine::kPlainVector) * vectors_for<T>(in_.width);
  }

 private:
  // The gradient by each point's value, which is its part of the bias's.
  [[nodiscard]] Matrix<T> value_rows() const {
    return {by_argument_.data, by_argument_.stride * terms_};
  }

  TaylorFunction<T> function_;
  Buffer<T> zeros_;
  const T* bias_;
  Buffer<T> slopes_;
  // This takes the place of the input's gradient, if there is none.
  Buffer<T> bias_terms_;
  Matrix<T> by_argument_;
};

// Computes activation(a) b, where the input holds a and then b. Its one setting is the activation's
// parameter.
template <class T>
class TaylorGate : public TaylorStage<T, TaylorGate<T>> {
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit TaylorGate(const StageContext<T>& context)
      : TaylorStage<T, TaylorGate>(context),
        function_(context.spec.activation, static_cast<T>(context.spec.settings.at(0)),
                  context.taylor),
        gates_(context.rows, out_.width),
        slopes_(context.rows, out_.width) {}

  void forward_point(Index first) {
    const Index units = out_.width;
    function_.apply(
        units, [&](Index term, Index column) { return load(in_.value.at(first + term, column)); },
        [&](Index term, Index column, Vec<T> value, Vec<T> slope) {
          store(gates_.at(first + term, column), first_lanes(value, units - column));
          store(slopes_.at(first + term, column), first_lanes(slope, units - column));
        });
    this->for_each_term(units, [&](Index term, Index column) {
      const auto b = second(first, column);
      store(out_.value.at(first + term, column),
            this->product(term, terms_at<T>(gates_, first, column), b));
      // This makes the slope by a.
      store(slopes_.at(first + term, column),
            this->product(term, terms_at<T>(slopes_, first, column), b));
    });
  }

  void backward_point(Index first) {
    for (const Index begin : {Index{0}, out_.width}) {
      const Matrix<T> slopes = begin == 0 ? slopes_ : gates_;
      this->for_each_term(out_.width, [&](Index term, Index column) {
        store_piece<T>(in_.gradient, first + term, begin + column,
                       this->back_through(term, terms_at<T>(out_.gradient, first, column),
                                          terms_at(slopes, first, column)));
      });
    }
  }

 private:
  // Returns a function that loads a vector of each term of b.
  [[nodiscard]] auto second(Index first, Index column) const {
    return [=, this](Index term) {
      return load_piece<T>(in_.value, first + term, out_.width + column);
    };
  }

  TaylorFunction<T> function_;
  Buffer<T> gates_;
  Buffer<T> slopes_;
};

// The base of the stages that multiply each point's columns by one polynomial, which is a function
// of a sum over those columns.
template <class T, class Derived>
class Normalizing : public TaylorStage<T, Derived> {
 protected:
  using Stage<T>::in_;
  using Stage<T>::out_;

  Normalizing(const StageContext<T>& context, std::string_view function, double setting)
      : TaylorStage<T, Derived>(context),
        factors_(context.rows, kLanes<T>),
        function_(function, static_cast<T>(setting), context.taylor) {}

  // Returns the sum over a row of vector(column), in every lane.
  template <class Vector>
  [[nodiscard]] Vec<T> sum(const Vector& vector) const {
    const auto term = [&](Index i) { return vector(i * kLanes<T>); };
    return reduce_add(sum_terms<Vec<T>>(vectors_for<T>(in_.width), term));
  }

  // Multiplies a point's output by the function of the polynomial whose terms are total(term).
  template <class Total>
  void normalize(Index first, const Total& total) {
    const Matrix<T> factor = factors_.from(first, 0);
    for (Index term = 0; term < this->terms_; ++term) store(factor.at(term), total(term));
    function_.apply(
        1, [&](Index term, Index) { return load(factor.at(term)); },
        [&](Index term, Index, Vec<T> value, Vec<T>) { store(factor.at(term), value); });
    this->for_each_term(in_.width, [&](Index term, Index column) {
      store(out_.value.at(first + term, column),
            this->product(term, output(first, column), terms_at(factor, 0, 0)));
    });
  }

  // Sets the input's gradient to u - y^T s. Here u is the output's gradient, taken back through a
  // product with b(column). The terms of s are total(term), which may read u, and y is the output.
  template <class Operand, class Total>
  void project(Index first, const Operand& b, const Total& total) {
    this->for_each_term(in_.width, [&](Index term, Index column) {
      store(in_.gradient.at(first + term, column),
            this->back_through(term, terms_at<T>(out_.gradient, first, column), b(column)));
    });
    for (Index term = 0; term < this->terms_; ++term) store(factors_.at(first + term), total(term));
    this->for_each_term(in_.width, [&](Index term, Index column) {
      T* to = in_.gradient.at(first + term, column);
      store(to, load(to) - this->back_through(term, terms_at<T>(factors_, first, 0),
                                              output(first, column)));
    });
  }

  [[nodiscard]] auto output(Index first, Index column) const {
    return terms_at<T>(out_.value, first, column);
  }

  // Each row has one vector, whose lanes are equal. A backward pass overwrites them.
  Buffer<T> factors_;

 private:
  TaylorFunction<T> function_;
};

// LayerNorm or RMSNorm, without its gain and shift. Settings: epsilon, and whether it centres.
template <class T>
class TaylorNorm : public Normalizing<T, TaylorNorm<T>> {
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit TaylorNorm(const StageContext<T>& context)
      : Normalizing<T, TaylorNorm>(context, "inverse_root", context.spec.settings.at(0)),
        centres_(context.spec.settings.at(1) != 0) {}

  void forward_point(Index first) {
    centre(first, in_.value, out_.value);
    this->normalize(first, [&](Index term) {
      return mean([&](Index column) {
        return this->product(term, this->output(first, column), this->output(first, column));
      });
    });
  }

  void backward_point(Index first) {
    const auto inverse = [&](Index) { return terms_at<T>(this->factors_, first, 0); };
    this->project(first, inverse, [&](Index term) {
      return mean([&](Index column) {
        return this->back_through(term, terms_at<T>(in_.gradient, first, column),
                                  this->output(first, column));
      });
    });
    centre(first, in_.gradient, in_.gradient);
  }

 private:
  template <class Vector>
  [[nodiscard]] Vec<T> mean(const Vector& vector) const {
    return this->sum(vector) / static_cast<T>(in_.width);
  }

  void centre(Index first, Matrix<T> from, Matrix<T> to) const {
    for (Index row = first; row < first + this->terms_; ++row) {
      const auto x = [&](Index column) { return load(from.at(row, column)); };
      const Vec<T> offset = centres_ ? mean(x) : Vec<T>(0);
      for (Index column = 0; column < in_.width; column += kLanes<T>)
        store(to.at(row, column), first_lanes(x(column) - offset, in_.width - column));
    }
  }

  bool centres_;
};

template <class T>
class TaylorSoftmax : public Normalizing<T, TaylorSoftmax<T>> {
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit TaylorSoftmax(const StageContext<T>& context)
      : Normalizing<T, TaylorSoftmax>(context, "reciprocal", 0), exp_("exp", 0, context.taylor) {}

  void forward_point(Index first) {
    const Index width = in_.width;
    const T top = *std::max_element(in_.value.at(first), in_.value.at(first, width));
    exp_.apply(
        width,
        [&](Index term, Index column) {
          return load(in_.value.at(first + term, column)) - (term == 0 ? top : 0);
        },
        [&](Index term, Index column, Vec<T> value, Vec<T> /*slope*/) {
          store(out_.value.at(first + term, column), first_lanes(value, width - column));
        });
    this->normalize(first, [&](Index term) { return total(out_.value, first + term); });
  }

  void backward_point(Index first) {
    this->project(
        first, [&](Index column) { return this->output(first, column); },
        [&](Index term) { return total(in_.gradient, first + term); });
  }

 private:
  [[nodiscard]] Vec<T> total(Matrix<T> matrix, Index row) const {
    return this->sum([&](Index column) { return load(matrix.at(row, column)); });
  }

  TaylorFunction<T> exp_;
};

}  // namespace

constinit const StageKind kinds::kTaylorActivation =
    StageKind::of<TaylorActivation>("taylor_activation");
constinit const StageKind kinds::kTaylorGate = StageKind::of<TaylorGate>("taylor_gate");
constinit const StageKind kinds::kTaylorNorm = StageKind::of<TaylorNorm>("taylor_norm");
constinit const StageKind kinds::kTaylorSoftmax = StageKind::of<TaylorSoftmax>("taylor_softmax");

}  // namespace fusemlp
