// The dense layer, out = activation(in W + b). Its tensors are W and, if it has a bias, b. Its one
// setting is the activation's parameter.
#include "layers/dense_products.hpp"
#include "layers/kinds.hpp"
#include "layers/vector_update.hpp"

namespace fusemlp {
namespace {

template <class T>
class Affine : public Stage<T> {
  using Stage<T>::spec_;
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit Affine(const StageContext<T>& context)
      : Stage<T>(context),
        rows_(context.rows),
        weights_{context.tensor(0), spec_.tensors[0].transposed},
        zeros_(out_.width),
        bias_{spec_.tensors.size() > 1 ? context.tensor(1).data : zeros_.data, 0},
        halved_(out_.has_gradient && !weights_.transposed && should_halve(context)),
        is_first_(context.index == 0),
        products_(spec_.may_round && !weights_.transposed && !in_.is_sparse, context.rows,
                  in_.width, out_.width, halved_ ? 2 : 1),
        halves_{Half(halved_ ? context.rows : 0, out_.width, bias_),
                Half(halved_ ? context.rows : 0, out_.width, {zeros_.data, 0})},
        activation_(spec_.activation, static_cast<T>(spec_.settings.at(0)),
                    halved_ ? halves_[0].sums : bias_, out_.value, out_.width,
                    context.backward_rows()) {
    if (out_.has_gradient) out_.activation = activation_.backward(out_.gradient);
  }

  // Multiplies the input (rows x fan_in) by the weights (fan_in x units).
  void forward(const Pass& pass, const Slice& slice, Workspace<T>& workspace) override {
    const auto sum_half = [&](Index half, const Epilogue<T>& epilogue, Matrix<T> begun = {}) {
      const Range inputs = Slice{{}, {.halves = 2}, half}.half_of<T>(in_.width);
      sum(pass, slice, inputs, epilogue, workspace, begun);
    };
    if (slice.partition.halves == 1) {
      if (!halved_) return sum(pass, slice, {0, in_.width}, activation_.forward(), workspace, {});
      sum_half(0, halves_[0].keep.forward());
      sum_half(1, activation_.forward());
    } else if (slice.is_pipelined && slice.half == 1) {
      sum_half(1, activation_.forward(), begun_ ? begun_->sums : Matrix<T>{});
    } else {
      sum_half(slice.half, (begun_ ? *begun_ : halves_[slice.half]).keep.forward());
    }
  }

  void join_halves(Range rows) override {
    activation_.forward()({halves_[1].sums.from(rows.begin, 0), rows, {0, out_.width}});
  }

  // Multiplies the gradient (rows x units) by the transposed weights (units x fan_in). The epilogue
  // applies the slope of the previous activation.
  void backward(const Pass& pass, const Slice& slice, Workspace<T>& workspace) override {
    if (in_.is_sparse) return backward_to_entries(pass, slice.rows, workspace);
    const Range inputs = slice.part_of<T>(slice.half_of<T>(in_.width));
    const Operand<T> weights = is_prepared(pass, slice)
                                   ? Operand<T>{transposed(slice).from(0, -inputs.begin), true}
                                   : weights_;
    multiply_back(pass, weights, slice.rows, inputs, in_.activation.epilogue(), workspace);
  }

  // A copy of the weights pays only while it stays in the cache.
  void reserve_for_pipeline(const Slice& slice) override {
    if (slice.partition.halves == 2 && !halved_ && !begun_)
      begun_.emplace(rows_, out_.width, Matrix<T>{zeros_.data, 0});
    const Index inputs = slice.half_of<T>(in_.width).size();
    if (transposed(slice).data == nullptr && shape() && has_backward() && !products_.may_round() &&
        inputs * out_.width * kBytes<T> <= machine::kL2Share)
      transposed(slice) = Buffer<T>(out_.width, inputs);
  }

  void prepare_backward(const Pass& pass, const Slice& slice) override {
    if (!is_prepared(pass, slice)) return;
    const Range inputs = slice.half_of<T>(in_.width);
    transpose<T>(weights_.stored.from(inputs.begin, 0), inputs.size(), out_.width,
                 transposed(slice));
  }

  void tangent(const Pass& /*pass*/, Range rows, Workspace<T>& workspace) override {
    const Epilogue<T> slope = out_.activation.epilogue();
    const Range units{0, out_.width};
    if (weights_.transposed) {
      multiply_by_dots<T>(in_.gradient, weights_.stored, rows, units, in_.width, slope);
    } else {
      multiply<T>({{in_.gradient}, weights_, rows, units, in_.width}, slope, workspace.dense);
    }
  }

  [[nodiscard]] bool has_backward() const override { return in_.has_gradient; }
  [[nodiscard]] bool reads_all_rows() const override { return products_.may_round(); }

  // The weights' gradient is the transposed input (fan_in x rows) times the gradient (rows x
  // units).
  void update(Index rows, const Updater<T>& updater, Rank rank, Partition partition,
              Workspace<T>& workspace) override {
    if (spec_.tensors.size() > 1)
      update_vector<T>(spec_.tensors[1], out_.gradient, rows, updater, rank);
    const Tensor& tensor = spec_.tensors[0];
    if (tensor.is_frozen) return;
    if (tensor.updates_sparsely) return update_touched(rows, updater, rank, workspace.terms);
    const TensorUpdate<T> target = updater.for_tensor(tensor);
    if (in_.is_sparse && workspace.sparse) {
      return multiply_sparse_transposed<T>(std::span(in_.sparse.rows).first(rows), out_.gradient,
                                           out_.width, rank.part_of({0, in_.width}, kLineItems<T>),
                                           weights_.transposed, target.epilogue(),
                                           *workspace.sparse);
    }
    const Slice slice = slice_of_weights<T>(rank, partition, tensor.rows, tensor.columns);
    const Matrix<T> left = weights_.transposed ? out_.gradient : in_.values_for(slice);
    const Matrix<T> right = weights_.transposed ? in_.value : out_.gradient;
    const Range columns = slice.part_of<T>({0, tensor.columns});
    products_.update({{left, true}, {right}, slice.rows, columns, rows}, rows, target.epilogue(),
                     workspace);
  }

  // The stage has no bias here. Each vector that spills into the next input's is then overwritten.
  void pack_gradient(Range rows, const PackedGradient<T>& packed) const override {
    const Matrix<T> to = packed.of(spec_.tensors[0]);
    const Matrix<T> values = in_.value.from(rows.begin, 0);
    const Matrix<T> gradient = out_.gradient.from(rows.begin, 0);
    for_each_vector<T>({0, in_.width}, out_.width, [=](Index input, Index unit) {
      Vec<T> sum = load(gradient.at(0, unit)) * *values.at(0, input);
      for (Index row = 1; row < rows.size(); ++row)
        sum = fma(load(gradient.at(row, unit)), Vec<T>(*values.at(row, input)), sum);
      store(to.at(input, unit), sum);
    });
  }

  [[nodiscard]] std::optional<ProductShape> shape() const override {
    if (weights_.transposed || in_.is_sparse) return std::nullopt;
    return ProductShape{in_.width, out_.width,       kLineItems<T>,
                        halved_,   in_.has_gradient, is_first_ && !in_.has_gradient};
  }

  [[nodiscard]] Index cycles() const override {
    const Tensor& tensor = spec_.tensors[0];
    return tensor.rows * vectors_for<T>(tensor.columns) / machine::kMultiplyAddsPerCycle +
           activation_.cycles() * vectors_for<T>(out_.width);
  }

 private:
  // In training, a stage with at least this many inputs sums each half of them separately and then
  // adds the two. The halves can then go to different threads without changing a bit.
  static constexpr Index kLeastHalved = 256;

  // Beside integer products, the extra pass is worth its time only if two threads would take the
  // halves.
  static bool should_halve(const StageContext<T>& context) {
    const Node<T>& in = context.in;
    if (in.width < kLeastHalved) return false;
    const bool rounds = context.spec.may_round && !in.is_sparse &&
                        rounding_pays({context.rows, context.out.width, in.width / 2}, 1);
    if (!rounds) return true;
    const bool reads_input = context.index == 0 && !in.has_gradient;
    const ProductShape shape{in.width, context.out.width, kLineItems<T>,
                             true,     in.has_gradient,   reads_input};
    return best_partition(shape, context.rows, 2, 1).halves == 2;
  }

  // The sums over one half of the inputs, and the epilogue that stores them.
  struct Half {
    Half(Index rows, Index width, Matrix<T> addend)
        : sums(rows, width), keep("identity", 0, addend, sums, width, 0) {}
    Buffer<T> sums;
    ActivationEpilogues<T> keep;
  };

  // Computes the forward product over some of the inputs.
  void sum(const Pass& pass, const Slice& slice, Range inputs, const Epilogue<T>& epilogue,
           Workspace<T>& workspace, Matrix<T> begun) {
    const Range units = slice.part_of<T>({0, out_.width});
    if (in_.is_sparse) {
      multiply_sparse<T>(in_.sparse.rows, weights_, slice.rows, inputs, units, epilogue);
    } else if (weights_.transposed) {
      multiply_by_dots<T>(in_.value, weights_.stored, slice.rows, units, in_.width, epilogue);
    } else {
      const Operand<T> left{in_.values_for(slice).from(0, inputs.begin)};
      const Operand<T> right{weights_.stored.from(inputs.begin, 0)};
      products_.forward({left, right, slice.rows, units, inputs.size(), begun}, pass.rows,
                        inputs.begin > 0 ? 1 : 0, epilogue, workspace);
    }
  }

  // A few rows do not pay for transposing the weights, and go backwards by dot products instead.
  [[nodiscard]] bool takes_dots(const Pass& pass) const {
    const Index vectors = vectors_for<T>(out_.width);
    const bool dots_pay = pass.rows * (vectors + machine::kLaneSum) <
                          (pass.rows + machine::kTransposition) * vectors + 4;
    return dots_pay && !weights_.transposed && !pass.rows_are_independent;
  }

  // Returns where prepare_backward() puts the transposed weights of a slice's inputs.
  Buffer<T>& transposed(const Slice& slice) {
    return transposed_[slice.partition.halves - 1 + slice.half];
  }

  bool is_prepared(const Pass& pass, const Slice& slice) {
    return slice.is_pipelined && transposed(slice).data != nullptr && !takes_dots(pass);
  }

  // Computes the backward product.
  void multiply_back(const Pass& pass, const Operand<T>& weights, Range rows, Range inputs,
                     const Epilogue<T>& epilogue, Workspace<T>& workspace) const {
    if (takes_dots(pass)) {
      multiply_by_dots<T>(out_.gradient, weights.stored, rows, inputs, out_.width, epilogue);
    } else {
      const Operand<T> transposed{weights.stored, !weights.transposed};
      products_.backward({{out_.gradient}, transposed, rows, inputs, out_.width}, pass.rows,
                         epilogue, workspace);
    }
  }

  // Finds the gradient by a sparse row's stored entries, from the weights of their columns alone.
  void backward_to_entries(const Pass& pass, Range rows, Workspace<T>& workspace) const {
    if (!workspace.sparse) return;
    constexpr Index kPicked = SparseScratch<T>::kPicked;
    const Matrix<T> picked = workspace.sparse->picked;
    std::array<T, kPicked> sums;
    const BackwardTarget<T> target{{sums.data(), 0}};
    for (Index row = rows.begin; row < rows.end; ++row) {
      const SparseRow<T>& entries = in_.sparse.rows[row];
      for (Index first = 0; first < entries.count; first += kPicked) {
        const Index count = std::min(kPicked, entries.count - first);
        for (Index i = 0; i < count; ++i) pick(entries.columns[first + i], picked.at(i));
        multiply_back(pass, {picked}, {row, row + 1}, {0, count}, target.epilogue(), workspace);
        std::copy_n(sums.begin(), count, in_.sparse.gradients_of(row) + first);
      }
    }
  }

  // Copies the weights of one input.
  void pick(Index input, T* to) const {
    const Matrix<T> stored = weights_.stored;
    if (weights_.transposed) {
      for (Index unit = 0; unit < out_.width; ++unit) to[unit] = *stored.at(unit, input);
      return;
    }
    for (Index unit = 0; unit < out_.width; unit += kLanes<T>) {
      store(to + unit, load(stored.at(input, unit)));
    }
  }

  // Updates the weights of the inputs that have a nonzero in the batch. A stored zero does not
  // count.
  void update_touched(Index rows, const Updater<T>& updater, Rank rank,
                      SparseTerms<T>& terms) const {
    const InputShare share(spec_.tensors[0], rank);
    if (!in_.is_sparse) return update_nonzero_columns(rows, updater, share, terms);
    for (Index row = 0; row < rows; ++row) {
      const SparseRow<T>& entries = in_.sparse.rows[row];
      for (Index i = 0; i < entries.count; ++i) {
        const bool is_own = share.has(entries.columns[i]);
        terms.add_if(entries.values[i] != 0 && is_own, entries.columns[i], row, entries.values[i]);
      }
    }
    update_sparsely<T>(spec_.tensors[0], terms, out_.gradient, updater);
  }

  // Does a sparse update from a batch that an earlier stage has made dense, a cache line of columns
  // at a time.
  void update_nonzero_columns(Index rows, const Updater<T>& updater, const InputShare& share,
                              SparseTerms<T>& terms) const {
    for (Index first = 0; first < in_.width; first += kLineItems<T>) {
      if (!share.has(first)) continue;
      const Range inputs = Range{0, in_.width}.block(first, kLineItems<T>);
      for (Index row = 0; row < rows; ++row) {
        for (Index input = inputs.begin; input < inputs.end; ++input) {
          const T value = *in_.value.at(row, input);
          terms.add_if(value != 0, input, row, value);
        }
      }
      update_sparsely<T>(spec_.tensors[0], terms, out_.gradient, updater);
    }
  }

  Index rows_;
  Operand<T> weights_;
  Buffer<T> zeros_;
  Matrix<T> bias_;
  bool halved_;
  bool is_first_;
  DenseProducts<T> products_;
  // The sums of the first half include the bias.
  std::array<Half, 2> halves_;
  ActivationEpilogues<T> activation_;
  // If a pipeline splits a stage that is not halved, these are the sums over its first half.
  std::optional<Half> begun_;
  // These are for all the inputs, and for each half of them.
  std::array<Buffer<T>, 3> transposed_;
};

}  // namespace

constinit const StageKind kinds::kAffine =
    StageKind::of<Affine>("affine", StageKind::Sparse::kMultiplies);

}  // namespace fusemlp
