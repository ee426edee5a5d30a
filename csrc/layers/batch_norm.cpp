// Batch normalisation (Ioffe and Szegedy, 2015). Tensors: gain, shift, and the running mean and
// variance. Settings: the momentum and epsilon.
//
// In training it standardises by the moments of the batch, unless its running statistics are frozen
// or the batch has only one row. Each sum over the batch is made in blocks of rows and then over
// the blocks, so its order does not depend on the threads, and only the blocks' sums cross cores.
#include "layers/kinds.hpp"
#include "layers/vector_update.hpp"

namespace fusemlp {
namespace {

template <class T>
class BatchNorm : public Stage<T> {
  using Stage<T>::spec_;
  using Stage<T>::in_;
  using Stage<T>::out_;
  using V = Vec<T>;
  using Pair = std::array<V, 2>;

 public:
  explicit BatchNorm(const StageContext<T>& context)
      : Stage<T>(context),
        gain_(context.tensor(0).data),
        shift_(context.tensor(1).data),
        running_{context.tensor(2).data, context.tensor(3).data},
        momentum_(static_cast<T>(spec_.settings.at(0))),
        epsilon_(static_cast<T>(spec_.settings.at(1))),
        block_sums_(spec_.couples_rows() ? 2 * ceil_div(context.rows, kRowsInBlock) : 0, in_.width),
        moments_(spec_.couples_rows() ? 2 : 0, in_.width),
        gradient_means_(spec_.couples_rows() ? 2 : 0, in_.width),
        results_(out_.has_gradient ? 4 : 0, in_.width) {}

  // Sets `moments_` to the batch's mean and variance.
  void summarize_values(const Pass& pass, Worker& worker) override {
    if (!spec_.couples_rows()) return;
    if (!pass.is_training) {
      if (worker.index == 0) counted_rows_ = 0;
      return;
    }
    const auto square = [](V x) { return x * x; };
    sum_blocks(pass, worker, [&](Range rows, Index column) -> Pair {
      const auto value = [&](Index i) { return load(in_.value.at(rows.begin + i, column)); };
      const V mean = sum_terms<V>(rows.size(), value) / static_cast<T>(rows.size());
      return {mean, sum_terms<V>(rows.size(), [&](Index i) { return square(value(i) - mean); })};
    });
    const auto count = static_cast<T>(std::max<Index>(pass.rows, 1));
    for_own_columns(worker, [&](Index column) {
      const auto size = [&](Index i) { return static_cast<T>(block(pass, i).size()); };
      const V mean =
          sum_terms<V>(blocks(pass), [&](Index i) { return block_sum(i, 0, column) * size(i); }) /
          count;
      const V squares = sum_terms<V>(blocks(pass), [&](Index i) {
        return block_sum(i, 1, column) + square(block_sum(i, 0, column) - mean) * size(i);
      });
      store(moments_.at(0, column), mean);
      store(moments_.at(1, column), squares / count);
    });
    const Index rows = share(pass, moments_, true, worker);
    if (worker.index == 0) counted_rows_ = rows;
    worker.wait();
  }

  void forward(const Pass& pass, const Slice& slice, Workspace<T>& /*workspace*/) override {
    const Matrix<T> values = in_.value;
    const Matrix<T> to = out_.value;
    for_each_column(
        slice.rows, uses_batch(pass), [=, this](Range rows, Index column, V mean, V inverse) {
          const V factor = inverse * load(gain_ + column);
          const V shift = load(shift_ + column);
          for (Index row = rows.begin; row < rows.end; ++row)
            store(to.at(row, column), fma(load(values.at(row, column)) - mean, factor, shift));
        });
  }

  // Sets `gradient_means_` to the batch's means of g s and of g, where g is the output's gradient
  // and s the standardised input.
  void summarize_gradient(const Pass& pass, Worker& worker) override {
    if (!spec_.couples_rows() || !pass.is_training) return;
    sum_blocks(pass, worker,
               [&](Range rows, Index column) { return sum_gradient(rows, column, true); });
    const auto count = static_cast<T>(std::max<Index>(pass.rows, 1));
    for_own_columns(worker, [&](Index column) {
      for (Index which = 0; which < 2; ++which) {
        const V sum =
            sum_terms<V>(blocks(pass), [&](Index i) { return block_sum(i, which, column); });
        store(results_.at(which, column), sum);
        store(gradient_means_.at(which, column), sum / count);
      }
    });
    share(pass, gradient_means_, false, worker);
    worker.wait();
  }

  // Computes gain (g - mean(g) - s mean(g s)) / deviation.
  void backward(const Pass& pass, const Slice& slice, Workspace<T>& /*workspace*/) override {
    if (!in_.has_gradient) return;
    if (!uses_batch(pass)) return rescale(out_.gradient, slice.rows, in_.gradient);
    const Matrix<T> values = in_.value;
    const Matrix<T> from = out_.gradient;
    const Matrix<T> to = in_.gradient;
    for_each_column(slice.rows, true, [=, this](Range rows, Index column, V mean, V inverse) {
      const V factor = inverse * load(gain_ + column);
      const V projection = load(gradient_means_.at(0, column)) * inverse;
      const V offset = load(gradient_means_.at(1, column));
      for (Index row = rows.begin; row < rows.end; ++row) {
        const V centred = load(values.at(row, column)) - mean;
        store(to.at(row, column),
              fnma(centred, projection, load(from.at(row, column)) - offset) * factor);
      }
    });
  }

  void tangent(const Pass& /*pass*/, Range rows, Workspace<T>& /*workspace*/) override {
    rescale(in_.gradient, rows, out_.gradient);
  }

  // A statistic's "gradient" is the change that it is to make.
  void update(Index rows, const Updater<T>& updater, Rank rank, Partition /*partition*/,
              Workspace<T>& /*workspace*/) override {
    if (!spec_.learns()) return;
    for_own_columns(rank, [&](Index column) {
      if (counted_rows_ <= 1) {
        const Pair sums = sum_gradient({0, rows}, column, false);
        store(results_.at(0, column), sums[0]);
        store(results_.at(1, column), sums[1]);
      }
      for (Index which = 0; which < 2; ++which) {
        store(results_.at(2 + which, column),
              counted_rows_ > 1 ? change_of_statistic(which, column, rows, updater) : V(0));
      }
    });
    for (Index which = 0; which < 4; ++which)
      update_vector<T>(spec_.tensors[which], results_.from(which, 0), 1, updater, rank);
  }

  [[nodiscard]] Index cycles() const override {
    return (spec_.couples_rows() ? 2 : 1) * machine::kPlainVector * vectors_for<T>(in_.width);
  }

 private:
  static constexpr Index kRowsInBlock = 16;

  static Index blocks(const Pass& pass) { return ceil_div(pass.rows, kRowsInBlock); }
  static Range block(const Pass& pass, Index number) {
    return Range{0, pass.rows}.block(number * kRowsInBlock, kRowsInBlock);
  }
  [[nodiscard]] V block_sum(Index number, Index which, Index column) const {
    return load(block_sums_.at(2 * number + which, column));
  }

  [[nodiscard]] bool uses_batch(const Pass& pass) const {
    return pass.is_training && counted_rows_ > 1;
  }

  // Returns the mean and the inverse standard deviation. A variance that has overflowed gives NaN,
  // so that the step fails.
  [[nodiscard]] Pair standardisation(Index column, bool of_batch) const {
    const V variance = load(of_batch ? moments_.at(1, column) : running_[1] + column);
    return {load(of_batch ? moments_.at(0, column) : running_[0] + column),
            1 / sqrt(abs(variance) + epsilon_) + (variance - variance)};
  }

  // Calls body(some rows, column, mean, inverse) for each vector's columns.
  template <class Body>
  [[gnu::always_inline]] void for_each_column(Range rows, bool of_batch, const Body& body) const {
    for (Index first = rows.begin; first < rows.end; first += 2 * kRowsInBlock) {
      for (Index column = 0; column < in_.width; column += kLanes<T>) {
        const Pair given = standardisation(column, of_batch);
        body(rows.block(first, 2 * kRowsInBlock), column, given[0], given[1]);
      }
    }
  }

  template <class Body>
  void for_own_columns(Rank rank, const Body& body) const {
    const Range columns = rank.part_of({0, in_.width}, kLineItems<T>);
    for (Index column = columns.begin; column < columns.end; column += kLanes<T>) body(column);
  }

  // Stores the two results of sums(rows, column) for each block, between barriers.
  template <class Sums>
  void sum_blocks(const Pass& pass, Worker& worker, const Sums& sums) {
    worker.wait();
    const Range own = worker.part_of({0, blocks(pass)});
    for (Index number = own.begin; number < own.end; ++number) {
      for (Index column = 0; column < in_.width; column += kLanes<T>) {
        const Pair found = sums(block(pass, number), column);
        store(block_sums_.at(2 * number, column), found[0]);
        store(block_sums_.at(2 * number + 1, column), found[1]);
      }
    }
    worker.wait();
  }

  // Replaces two rows of means by those over all processes, and returns the rows of them all.
  Index share(const Pass& pass, Matrix<T> means, bool has_variance, Worker& worker) const {
    if (pass.share_moments == nullptr) return pass.rows;
    return (*pass.share_moments)({{means.data, means.stride}, in_.width, pass.rows, has_variance},
                                 worker);
  }

  // Returns the gradients of the gain and of the shift.
  [[nodiscard]] Pair sum_gradient(Range rows, Index column, bool of_batch) const {
    const Pair given = standardisation(column, of_batch);
    const auto gradient = [&](Index i) { return load(out_.gradient.at(rows.begin + i, column)); };
    const V products = sum_terms<V>(rows.size(), [&](Index i) {
      return gradient(i) * (load(in_.value.at(rows.begin + i, column)) - given[0]);
    });
    return {products * given[1], sum_terms<V>(rows.size(), gradient)};
  }

  // Multiplies by the slope that the running statistics give.
  void rescale(Matrix<T> from, Range all_rows, Matrix<T> to) const {
    for_each_column(all_rows, false, [&](Range rows, Index column, V /*mean*/, V inverse) {
      const V factor = inverse * load(gain_ + column);
      for (Index row = rows.begin; row < rows.end; ++row)
        store(to.at(row, column), load(from.at(row, column)) * factor);
    });
  }

  // The change follows any that earlier batches have stored. Each process gives its rows' share.
  [[nodiscard]] V change_of_statistic(Index which, Index column, Index own_rows,
                                      const Updater<T>& updater) const {
    const auto count = static_cast<T>(counted_rows_);
    V running = load(running_[which] + column);
    if (const T* earlier = updater.earlier_sums())
      running += load(earlier + spec_.tensors[2 + which].offset + column);
    const V unbiased = load(moments_.at(which, column)) * (which == 0 ? 1 : count / (count - 1));
    return (unbiased - running) * (momentum_ * (static_cast<T>(own_rows) / count));
  }

  const T* gain_;
  const T* shift_;
  std::array<const T*, 2> running_;
  T momentum_;
  T epsilon_;
  // The moments of the last pass came from this many rows, in all processes.
  Index counted_rows_ = 0;
  Buffer<T> block_sums_;
  Buffer<T> moments_;
  Buffer<T> gradient_means_;
  // This has a row for each tensor, to give to the updater.
  Buffer<T> results_;
};

}  // namespace

constinit const StageKind kinds::kBatchNorm = StageKind::of<BatchNorm>("batch_norm");

}  // namespace fusemlp
