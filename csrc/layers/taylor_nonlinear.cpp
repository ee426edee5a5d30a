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
class TaylorActivation : public Stage<T> {
  using Stage<T>::spec_;
  using Stage<T>::in_;
  using Stage<T>::out_;
  using Stage<T>::terms_;

 public:
  explicit TaylorActivation(const StageContext<T>& context)
      : Stage<T>(context),
        function_(spec_.activation, static_cast<T>(spec_.settings.at(0)), context.taylor),
        only_adds_(spec_.is_in_place && spec_.activation == "identity"),
        zeros_(in_.width),
        bias_(spec_.tensors.empty() ? zeros_.data : context.tensor(0).data),
        slopes_(only_adds_ ? 0 : context.backward_rows(), in_.width),
        by_argument_(in_.has_gradient ? in_.gradient : out_.gradient) {}

  [[gnu::flatten]] void forward(const Pass& /*pass*/, const Slice& slice,
                                Workspace<T>& /*workspace*/) override {
    const Index width = in_.width;
    const Index stride = in_.value.stride;
    T* const to = out_.value.data;
    T* const slopes = out_.has_gradient ? slopes_.data : nullptr;
    const auto argument = [stride, from = in_.value.data, bias = bias_](Index row, Index column,
                                                                        bool is_value) {
      const Vec<T> x = load(from + row * stride + column);
      return is_value ? x + load(bias + column) : x;
    };
    if (only_adds_) {
      for (Index row = slice.rows.begin; row < slice.rows.end; row += terms_) {
        for (Index column = 0; column < width; column += kLanes<T>)
          store(to + row * stride + column, argument(row, column, true));
      }
      return;
    }
    function_.apply(slice.rows, width, argument,
                    [=](Index row, Index column, bool is_value, Vec<T> value, Vec<T> slope) {
                      const Index at = row * stride + column;
                      store(to + at, is_value ? first_lanes(value, width - column) : value);
                      if (slopes != nullptr) store(slopes + at, slope);
                    });
  }

  [[nodiscard]] bool has_backward() const override { return out_.has_gradient && !only_adds_; }

  // A term reads only itself and higher ones, so it may be stored over the output's gradient.
  [[gnu::flatten]] void backward(const Pass& /*pass*/, const Slice& slice,
                                 Workspace<T>& /*workspace*/) override {
    constexpr int kMostVectors = 8;
    for (Index column = 0; column < in_.width; column += kMostVectors * kLanes<T>) {
      const Matrix<T> gradient = out_.gradient.from(0, column);
      const Matrix<T> slopes = slopes_.from(0, column);
      const Matrix<T> to = by_argument_.from(0, column);
      with_constant<kMostVectors>(vectors_for<T>(in_.width - column), [&](auto count) {
        for (Index first = slice.rows.begin; first < slice.rows.end; first += terms_) {
          for (Index term = 0; term < terms_; ++term) {
            store_products<count>(this->taylor_[term].transposed, gradient.from(first, 0),
                                  slopes.from(first, 0), to.at(first + term));
          }
        }
      });
    }
  }

  // No evaluator runs a tangent pass through such a network.
  void tangent(const Pass& /*pass*/, Range /*rows*/, Workspace<T>& /*workspace*/) override {}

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
  bool only_adds_;
  Buffer<T> zeros_;
  const T* bias_;
  Buffer<T> slopes_;
  // This is the input's gradient or, if it has none, takes the place of the output's.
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
        {first, first + this->terms_}, units,
        [&](Index row, Index column, bool) { return load(in_.value.at(row, column)); },
        [&](Index row, Index column, bool, Vec<T> value, Vec<T> slope) {
          store(gates_.at(row, column), first_lanes(value, units - column));
          store(slopes_.at(row, column), first_lanes(slope, units - column));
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
        {0, this->terms_}, 1, [&](Index term, Index, bool) { return load(factor.at(term)); },
        [&](Index term, Index, bool, Vec<T> value, Vec<T>) { store(factor.at(term), value); });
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
        {first, first + this->terms_}, width,
        [&](Index row, Index column, bool is_value) {
          return load(in_.value.at(row, column)) - (is_value ? top : 0);
        },
        [&](Index row, Index column, bool, Vec<T> value, Vec<T> /*slope*/) {
          store(out_.value.at(row, column), first_lanes(value, width - column));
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
