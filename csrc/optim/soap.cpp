// SOAP (Vyas and others, 2024) runs Adam in the eigenbases of G G^T and G^T G, where G is a layer's
// weight gradient with the bias's gradient as one more row.
#include <bit>
#include <deque>
#include <optional>

#include "optim/eigenbasis.hpp"
#include "optim/matrix_rule.hpp"
#include "optim/rules.hpp"

namespace fusemlp {
namespace {

// The statistics are a moving average over every second gradient, with this decay. It and the
// period below were chosen with bench/accuracy.py --tuned.
constexpr double kStatisticsDecay = 0.8;

// Returns the steps between refreshes of the bases: one at first, and more as training goes on.
std::int64_t refresh_period(std::int64_t update) {
  const auto eighth = static_cast<std::uint64_t>(update / 8);
  return std::clamp<std::int64_t>(static_cast<std::int64_t>(std::bit_floor(eighth)), 1, 32);
}

// One side of a layer's preconditioner: the statistics G G^T or G^T G, and their eigenbasis.
template <class T>
struct Side {
  Side(T* state, const T* proposal, Index size)
      : size(size),
        statistics{state, padded_stride<T>(size)},
        basis(statistics.from(size, 0)),
        proposal(proposal),
        next(size, size),
        rotation(size, size),
        step(size) {}

  // Updates the basis, and returns whether it changed. `rotation` then takes coordinates in the old
  // basis to the new one.
  bool refresh(bool is_proposed, Scratch<T>& scratch) {
    if (is_proposed) {
      std::copy_n(proposal, size * basis.stride, next.data);
    } else if (!step(statistics, basis, next, scratch)) {
      return false;
    }
    multiply_into<T>(rotation, {next}, {basis, true}, {0, size}, size, size, scratch);
    copy_rows<T>(next, {0, size}, size, basis);
    return true;
  }

  // Adds this thread's rows of the product a b to the decayed statistics.
  void update_statistics(Operand<T> a, Operand<T> b, Index depth, Rank rank, Scratch<T>& scratch) {
    const Range rows = rank.part_of({0, size}, 8);
    multiply_into<T>(next, a, b, rows, depth, size, scratch);
    for_each_vector<T>(rows, size, [&](Index row, Index column) {
      T* mean = statistics.at(row, column);
      store(mean,
            fma(load(mean), Vec<T>(static_cast<T>(kStatisticsDecay)), load(next.at(row, column))));
    });
  }

  Index size;
  Matrix<T> statistics;
  // Each row of the basis is an eigenvector.
  Matrix<T> basis;
  const T* proposal;
  Buffer<T> next;
  Buffer<T> rotation;
  BasisStep<T> step;
};

// SOAP's state and working memory for one layer.
template <class T>
class Layer {
 public:
  Layer(const MatrixSpec& spec, const Tensor& weight, const Tensor* bias, T* slots,
        const T* proposals)
      : weight_(weight),
        rows_(weight.rows + (bias != nullptr ? 1 : 0)),
        trained_rows_(bias != nullptr && bias->is_frozen ? weight.rows : rows_),
        first_(rows_, weight.columns),
        second_(rows_, weight.columns),
        third_(rows_, weight.columns) {
    const auto add = [&](std::optional<Side<T>>& side, const SideSpec& given, Index size) {
      if (given.state >= 0) side.emplace(slots + given.state, proposals + given.proposal, size);
    };
    add(left_, spec.left, rows_);
    add(right_, spec.right, weight.columns);
  }

  // Scales this thread's rows of the gradient by `factor`, and adds the penalties to them.
  void add_penalties(T* flat, T factor, const Updater<T>& updater, Rank rank) const {
    const TensorUpdate<T> target = updater.for_tensor(weight_);
    const Coefficients<T>& c = target.coefficients;
    const Matrix<T> gradient = weight_.in(flat);
    for_each_vector<T>(own_rows(rank), weight_.columns, [&](Index row, Index column) {
      Vec<T> total = row < trained_rows_ ? load(gradient.at(row, column)) * factor : Vec<T>(0);
      if (row < weight_.rows) {
        const Vec<T> weight = load(target.values.at(row, column));
        total = fma(Vec<T>(c.twice_l2), weight, total) + sign(weight) * c.l1;
      }
      store(gradient.at(row, column), total);
    });
  }

  [[nodiscard]] bool has_frozen_bias() const { return trained_rows_ < rows_; }

  // Updates the bases, and rotates Adam's moments with them. The second moment is multiplied by the
  // squares of the rotation's entries.
  void refresh(bool is_proposed, const Updater<T>& updater, Scratch<T>& scratch) {
    const std::array moments = moments_of(updater.for_tensor(weight_));
    const Range all{0, rows_};
    const Index width = weight_.columns;
    for (std::optional<Side<T>>* side : {&left_, &right_}) {
      if (!*side || !(*side)->refresh(is_proposed, scratch)) continue;
      const Matrix<T> rotation = (*side)->rotation;
      const Index size = (*side)->size;
      for (const Matrix<T> moment : moments) {
        if (side == &left_) {
          multiply_into<T>(first_, {rotation}, {moment}, all, rows_, width, scratch);
        } else {
          multiply_into<T>(first_, {moment}, {rotation, true}, all, width, width, scratch);
        }
        copy_rows<T>(first_, all, width, moment);
        for_each_vector<T>({0, size}, size, [&](Index row, Index column) {
          store(rotation.at(row, column),
                load(rotation.at(row, column)) * load(rotation.at(row, column)));
        });
      }
    }
  }

  void update_statistics(T* flat, Rank rank, Scratch<T>& scratch) {
    const Matrix<T> gradient = weight_.in(flat);
    if (left_)
      left_->update_statistics({gradient}, {gradient, true}, weight_.columns, rank, scratch);
    if (right_) right_->update_statistics({gradient, true}, {gradient}, rows_, rank, scratch);
  }

  // Rotates this thread's rows of the gradient into the bases, runs Adam on them, and rotates the
  // result out of the right basis. None of that needs another thread's results.
  void step_in_bases(T* flat, const Updater<T>& updater, Rank rank, Scratch<T>& scratch) {
    const Range rows = own_rows(rank);
    const Index width = weight_.columns;
    Matrix<T> rotated = weight_.in(flat);
    if (left_) {
      multiply_into<T>(first_, {left_->basis}, {rotated}, rows, rows_, width, scratch);
      rotated = first_;
    }
    if (right_) {
      multiply_into<T>(second_, {rotated}, {right_->basis, true}, rows, width, width, scratch);
      rotated = second_;
    }
    const TensorUpdate<T> target = updater.for_tensor(weight_);
    const Coefficients<Vec<T>> c = target.coefficients.template as<Vec<T>>();
    const Vec<T> limit(static_cast<T>(updater.rate() * weight_.rate_factor));
    const std::array moments = moments_of(target);
    const Matrix<T> changes = right_ ? first_ : third_;
    for_each_vector<T>(rows, width, [&](Index row, Index column) {
      std::array state{load(moments[0].at(row, column)), load(moments[1].at(row, column))};
      const Vec<T> change = Adam::change(load(rotated.at(row, column)), state, c);
      store(changes.at(row, column),
            select(change > limit, limit, select(change < -limit, -limit, change)));
      for (const int slot : {0, 1}) store(moments[slot].at(row, column), state[slot]);
    });
    if (right_) multiply_into<T>(third_, {changes}, {right_->basis}, rows, width, width, scratch);
  }

  // Rotates the change out of the left basis, and adds it to the weights. A barrier must come
  // first.
  void update_weights(const Updater<T>& updater, Rank rank, Scratch<T>& scratch) {
    Range rows = own_rows(rank);
    rows.end = std::min(rows.end, trained_rows_);
    const Matrix<T> changes = left_ ? first_ : third_;
    if (left_) {
      multiply_into<T>(changes, {left_->basis, true}, {third_}, rows, rows_, weight_.columns,
                       scratch);
    }
    const TensorUpdate<T> target = updater.for_tensor(weight_);
    for_each_vector<T>(rows, weight_.columns, [&](Index row, Index column) {
      const Vec<T> weight = load(target.values.at(row, column));
      const Vec<T> decay(row < weight_.rows ? target.coefficients.decay : 0);
      store(target.values.at(row, column),
            weight + fnma(decay, weight, load(changes.at(row, column))));
    });
  }

 private:
  [[nodiscard]] Range own_rows(Rank rank) const { return rank.part_of({0, rows_}, 2); }

  static std::array<Matrix<T>, 2> moments_of(const TensorUpdate<T>& target) {
    const Index stride = target.values.stride;
    return {Matrix<T>{target.slots, stride}, Matrix<T>{target.slots + target.slot_step, stride}};
  }

  Tensor weight_;
  // The rows include the bias, which follows the weights in memory.
  Index rows_;
  Index trained_rows_;
  std::optional<Side<T>> left_;
  std::optional<Side<T>> right_;
  Buffer<T> first_;
  Buffer<T> second_;
  // This is the only buffer of which a thread reads other threads' rows.
  Buffer<T> third_;
};

// Runs SOAP on all the layers that it preconditions.
template <class T>
class SoapRule : public MatrixRule<T> {
 public:
  SoapRule(const RuleSpec& spec, std::span<const Tensor> tensors, T* slots, Index slot_items)
      : proposed_for_(spec.proposed_for), updated_tensors_(tensors.size()) {
    for (const MatrixSpec& matrix : spec.matrices) {
      check(matrix, spec, tensors, slot_items);
      const Tensor& weight = tensors[matrix.weight];
      if (weight.is_frozen) continue;
      const Tensor* bias = matrix.has_bias ? &tensors[matrix.weight + 1] : nullptr;
      layers_.emplace_back(matrix, weight, bias, slots, static_cast<const T*>(spec.proposals));
      std::fill_n(updated_tensors_.begin() + matrix.weight, matrix.has_bias ? 2 : 1, true);
      longest_ = std::max({longest_, weight.rows + 1, weight.columns});
    }
  }

  [[nodiscard]] const std::vector<bool>& updated_tensors() const override {
    return updated_tensors_;
  }

  void reserve(Index team) override {
    // Zeros are not skipped, so a scratch needs no masks for longer sides than these.
    const Index side = std::min(longest_, std::max(kBlockRows, kDenseDepth));
    while (std::ssize(scratches_) < team)
      scratches_.emplace_back(side, side, true).skips_zeros = false;
  }

  void apply(T* gradient, T factor, const Updater<T>& updater, Worker& worker) override {
    Scratch<T>& scratch = scratches_[worker.index];
    const std::int64_t update = updater.number();
    const std::int64_t period = refresh_period(update);
    const bool is_proposed = *proposed_for_ == update;
    const bool refreshes = is_proposed || update % period == 0;
    const bool changes_gradient = factor != 1 || updater.has_penalty() ||
                                  std::ranges::any_of(layers_, &Layer<T>::has_frozen_bias);
    for (Index which = 0; which < std::ssize(layers_); ++which) {
      if (changes_gradient) layers_[which].add_penalties(gradient, factor, updater, worker);
      if (refreshes && which % worker.size == worker.index) {
        layers_[which].refresh(is_proposed, updater, scratch);
      }
    }
    if (changes_gradient || refreshes) worker.wait();
    for (Layer<T>& layer : layers_) {
      if (period == 1 || update % 2 != 0) layer.update_statistics(gradient, worker, scratch);
      layer.step_in_bases(gradient, updater, worker, scratch);
    }
    worker.wait();
    for (Layer<T>& layer : layers_) layer.update_weights(updater, worker, scratch);
  }

 private:
  static void check(const MatrixSpec& matrix, const RuleSpec& spec, std::span<const Tensor> tensors,
                    Index slot_items) {
    const Index extra = matrix.has_bias ? 1 : 0;
    bool fits = matrix.weight >= 0 && matrix.weight + extra < std::ssize(tensors);
    if (fits) {
      const Tensor& weight = tensors[matrix.weight];
      const Tensor& last = tensors[matrix.weight + extra];
      const auto has_room = [&](const SideSpec& side, Index size) {
        const Index items = size * padded_stride<T>(size);
        return side.state < 0 || (side.state + 2 * items <= slot_items && side.proposal >= 0 &&
                                  side.proposal + items <= spec.proposal_items);
      };
      fits = last.offset == weight.offset + extra * weight.rows * weight.stride &&
             last.stride == weight.stride && has_room(matrix.left, weight.rows + extra) &&
             has_room(matrix.right, weight.columns);
    }
    if (!fits) throw std::invalid_argument("The optimizer's matrices do not fit the model.");
  }

  const std::int64_t* proposed_for_;
  std::vector<bool> updated_tensors_;
  std::deque<Layer<T>> layers_;
  std::deque<Scratch<T>> scratches_;
  Index longest_ = 1;
};

}  // namespace

template <class T>
std::unique_ptr<MatrixRule<T>> MatrixRule<T>::make(const RuleSpec& spec,
                                                   std::span<const Tensor> tensors, T* slots,
                                                   Index slot_items) {
  if (spec.matrices.empty()) return nullptr;
  if (spec.name != Soap::name) throw_unknown_name(spec.name);
  return std::make_unique<SoapRule<T>>(spec, tensors, slots, slot_items);
}

template class MatrixRule<float>;
template class MatrixRule<double>;

}  // namespace fusemlp
