// SOAP (Vyas and others, 2024): Adam in the eigenbases of G G^T and G^T G, for each layer's
// gradient G, of which the bias's is one more row.
#include <bit>
#include <deque>
#include <optional>

#include "optim/eigenbasis.hpp"
#include "optim/matrix_rule.hpp"
#include "optim/rules.hpp"

namespace fusemlp {
namespace {

// The statistics take in every second gradient, and keep this share of what they were. These and
// the period below were chosen with bench/accuracy.py --tuned.
constexpr double kMemory = 0.8;

// The bases move at every step at first, and less often as training settles.
std::int64_t refresh_period(std::int64_t update) {
  const auto eighth = static_cast<std::uint64_t>(update / 8);
  return std::clamp<std::int64_t>(static_cast<std::int64_t>(std::bit_floor(eighth)), 1, 32);
}

// The rows or the columns of a layer.
template <class T>
struct Side {
  Side(T* state, const T* proposal, Index size)
      : size(size),
        statistics{state, padded_stride<T>(size)},
        basis(statistics.from(size, 0)),
        proposal(proposal),
        next(size, size),
        turn(size, size),
        step(size) {}

  // Moves the basis. `turn` then takes coordinates in the old one to the new.
  bool refresh(bool is_proposed, Scratch<T>& scratch) {
    if (is_proposed) {
      std::copy_n(proposal, size * basis.stride, next.data);
    } else if (!step(statistics, basis, next, scratch)) {
      return false;
    }
    multiply_into<T>(turn, {next}, {basis, true}, {0, size}, size, size, scratch);
    copy_rows<T>(next, {0, size}, size, basis);
    return true;
  }

  // Blends this thread's rows of a b into the statistics.
  void observe(Operand<T> a, Operand<T> b, Index depth, Rank rank, Scratch<T>& scratch) {
    const Range rows = rank.part_of({0, size}, 8);
    multiply_into<T>(next, a, b, rows, depth, size, scratch);
    for_each_vector<T>(rows, size, [&](Index row, Index column) {
      T* mean = statistics.at(row, column);
      store(mean, fma(load(mean), Vec<T>(static_cast<T>(kMemory)), load(next.at(row, column))));
    });
  }

  Index size;
  Matrix<T> statistics;
  Matrix<T> basis;  // a vector in each row
  const T* proposal;
  Buffer<T> next;
  Buffer<T> turn;
  BasisStep<T> step;
};

template <class T>
class Layer {
 public:
  Layer(const MatrixSpec& spec, const Tensor& weight, const Tensor* bias, T* slots,
        const T* proposals)
      : weight_(weight),
        rows_(weight.rows + (bias != nullptr ? 1 : 0)),
        moved_rows_(bias != nullptr && bias->is_frozen ? weight.rows : rows_),
        first_(rows_, weight.columns),
        second_(rows_, weight.columns),
        third_(rows_, weight.columns) {
    const auto add = [&](std::optional<Side<T>>& side, const SideSpec& given, Index size) {
      if (given.state >= 0) side.emplace(slots + given.state, proposals + given.proposal, size);
    };
    add(left_, spec.left, rows_);
    add(right_, spec.right, weight.columns);
  }

  // Adds the penalties to this thread's rows of the gradient.
  void complete(T* flat, T factor, const Updater<T>& updater, Rank rank) const {
    const TensorUpdate<T> target = updater.of(weight_);
    const Coefficients<T>& c = target.coefficients;
    const Matrix<T> gradient = weight_.in(flat);
    for_each_vector<T>(own_rows(rank), weight_.columns, [&](Index row, Index column) {
      Vec<T> slope = row < moved_rows_ ? load(gradient.at(row, column)) * factor : Vec<T>(0);
      if (row < weight_.rows) {
        const Vec<T> weight = load(target.values.at(row, column));
        slope = fma(Vec<T>(c.twice_l2), weight, slope) + sign(weight) * c.l1;
      }
      store(gradient.at(row, column), slope);
    });
  }

  [[nodiscard]] bool has_frozen_bias() const { return moved_rows_ < rows_; }

  // Moves the bases, and carries Adam's moments along: the second by the squares of the turn.
  void refresh(bool is_proposed, const Updater<T>& updater, Scratch<T>& scratch) {
    const std::array moments = moments_of(updater.of(weight_));
    const Range all{0, rows_};
    const Index width = weight_.columns;
    for (std::optional<Side<T>>* side : {&left_, &right_}) {
      if (!*side || !(*side)->refresh(is_proposed, scratch)) continue;
      const Matrix<T> turn = (*side)->turn;
      const Index size = (*side)->size;
      for (const Matrix<T> moment : moments) {
        if (side == &left_) {
          multiply_into<T>(first_, {turn}, {moment}, all, rows_, width, scratch);
        } else {
          multiply_into<T>(first_, {moment}, {turn, true}, all, width, width, scratch);
        }
        copy_rows<T>(first_, all, width, moment);
        for_each_vector<T>({0, size}, size, [&](Index row, Index column) {
          store(turn.at(row, column), load(turn.at(row, column)) * load(turn.at(row, column)));
        });
      }
    }
  }

  void observe(T* flat, Rank rank, Scratch<T>& scratch) {
    const Matrix<T> gradient = weight_.in(flat);
    if (left_) left_->observe({gradient}, {gradient, true}, weight_.columns, rank, scratch);
    if (right_) right_->observe({gradient, true}, {gradient}, rows_, rank, scratch);
  }

  // All that a thread can do with its own rows: into the bases, Adam, and out of the right one.
  void step_in_bases(T* flat, const Updater<T>& updater, Rank rank, Scratch<T>& scratch) {
    const Range rows = own_rows(rank);
    const Index width = weight_.columns;
    Matrix<T> turned = weight_.in(flat);
    if (left_) {
      multiply_into<T>(first_, {left_->basis}, {turned}, rows, rows_, width, scratch);
      turned = first_;
    }
    if (right_) {
      multiply_into<T>(second_, {turned}, {right_->basis, true}, rows, width, width, scratch);
      turned = second_;
    }
    const TensorUpdate<T> target = updater.of(weight_);
    const Coefficients<Vec<T>> c = target.coefficients.template as<Vec<T>>();
    const Vec<T> limit(static_cast<T>(updater.rate() * weight_.rate_factor));
    const std::array moments = moments_of(target);
    const Matrix<T> changes = right_ ? first_ : third_;
    for_each_vector<T>(rows, width, [&](Index row, Index column) {
      std::array state{load(moments[0].at(row, column)), load(moments[1].at(row, column))};
      const Vec<T> change = Adam::change(load(turned.at(row, column)), state, c);
      store(changes.at(row, column),
            select(change > limit, limit, select(change < -limit, -limit, change)));
      for (const int slot : {0, 1}) store(moments[slot].at(row, column), state[slot]);
    });
    if (right_) multiply_into<T>(third_, {changes}, {right_->basis}, rows, width, width, scratch);
  }

  // After a barrier: out of the left basis, and into the weights.
  void move(const Updater<T>& updater, Rank rank, Scratch<T>& scratch) {
    Range rows = own_rows(rank);
    rows.end = std::min(rows.end, moved_rows_);
    const Matrix<T> changes = left_ ? first_ : third_;
    if (left_) {
      multiply_into<T>(changes, {left_->basis, true}, {third_}, rows, rows_, weight_.columns,
                       scratch);
    }
    const TensorUpdate<T> target = updater.of(weight_);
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
  Index rows_;  // with the bias, which follows the weights in memory
  Index moved_rows_;
  std::optional<Side<T>> left_;
  std::optional<Side<T>> right_;
  Buffer<T> first_;
  Buffer<T> second_;
  Buffer<T> third_;  // the only one that other threads read
};

template <class T>
class SoapRule : public MatrixRule<T> {
 public:
  SoapRule(const RuleSpec& spec, std::span<const Tensor> tensors, T* slots, Index slot_items)
      : proposed_for_(spec.proposed_for), claims_(tensors.size()) {
    for (const MatrixSpec& matrix : spec.matrices) {
      check(matrix, spec, tensors, slot_items);
      const Tensor& weight = tensors[matrix.weight];
      if (weight.is_frozen) continue;
      const Tensor* bias = matrix.has_bias ? &tensors[matrix.weight + 1] : nullptr;
      layers_.emplace_back(matrix, weight, bias, slots, static_cast<const T*>(spec.proposals));
      std::fill_n(claims_.begin() + matrix.weight, matrix.has_bias ? 2 : 1, true);
      longest_ = std::max({longest_, weight.rows + 1, weight.columns});
    }
  }

  [[nodiscard]] const std::vector<bool>& claims() const override { return claims_; }

  void make_room(Index team) override {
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
    const bool completes = factor != 1 || updater.has_penalty() ||
                           std::ranges::any_of(layers_, &Layer<T>::has_frozen_bias);
    for (Index which = 0; which < std::ssize(layers_); ++which) {
      if (completes) layers_[which].complete(gradient, factor, updater, worker);
      if (refreshes && which % worker.size == worker.index) {
        layers_[which].refresh(is_proposed, updater, scratch);
      }
    }
    if (completes || refreshes) worker.wait();
    for (Layer<T>& layer : layers_) {
      if (period == 1 || update % 2 != 0) layer.observe(gradient, worker, scratch);
      layer.step_in_bases(gradient, updater, worker, scratch);
    }
    worker.wait();
    for (Layer<T>& layer : layers_) layer.move(updater, worker, scratch);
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
  std::vector<bool> claims_;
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
  if (spec.name != Soap::name) refuse_name(spec.name);
  return std::make_unique<SoapRule<T>>(spec, tensors, slots, slot_items);
}

template class MatrixRule<float>;
template class MatrixRule<double>;

}  // namespace fusemlp
