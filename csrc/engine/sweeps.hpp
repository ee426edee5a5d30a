// Passes over all the parameters, for the options that cannot be fused into a product.
#pragma once

#include <numeric>

#include "engine/network.hpp"

namespace fusemlp {

template <class T>
class Sweeps {
 public:
  explicit Sweeps(const Model<T>& model) : model_(model) {
    for (const StageSpec& stage : model.stages) {
      for (const Tensor& tensor : stage.tensors) {
        const Index rows = ceil_div(kChunkItems, tensor.stride);
        for (Index first = 0; first < tensor.rows; first += rows) {
          chunks_.push_back({&tensor, Range{0, tensor.rows}.block(first, rows)});
        }
      }
    }
    squares_.resize(chunks_.size());
  }

  // Squares this member's chunks. After a barrier, total_squares() has the sum.
  void square(const T* flat, bool weights_only, Member member) {
    for_each_chunk(member, [&](const Chunk& chunk, Index which) {
      squares_[which] = weights_only && !chunk.tensor->is_weight
                            ? 0
                            : sum_of_squares(flat + chunk.offset(), chunk.size());
    });
  }

  [[nodiscard]] double total_squares() const {
    return std::accumulate(squares_.begin(), squares_.end(), 0.0);
  }

  // Applies `factor` times the sum of the stored gradients, which are the first `count` rows.
  void apply(Matrix<T> gradients, Index count, T factor, const Updater<T>& updater,
             Member member) const {
    T* sum = gradients.at(member.rank * count / member.size);  // a row that this thread wrote
    for_each_chunk(member, [&](const Chunk& chunk, Index /*which*/) {
      const Index end = count == 1 && factor == 1 ? 0 : chunk.offset() + chunk.size();
      for (Index at = chunk.offset(); at < end; at += kLanes<T>) {
        Vec<T> total = load(gradients.at(0, at));
        for (Index row = 1; row < count; ++row) total += load(gradients.at(row, at));
        store(sum + at, total * factor);
      }
      const UpdateTarget<T> target = updater.target(*chunk.tensor);
      updater.deferred(target)(
          {{sum + chunk.offset(), chunk.tensor->stride}, chunk.rows, {0, chunk.tensor->columns}});
    });
  }

  // average += share * (parameters - average)
  void blend(T* average, T share, Member member) const {
    for_each_chunk(member, [&](const Chunk& chunk, Index /*which*/) {
      for (Index at = chunk.offset(); at < chunk.offset() + chunk.size(); at += kLanes<T>) {
        const Vec<T> old = load(average + at);
        store(average + at, fma(Vec<T>(share), load(model_.parameters + at) - old, old));
      }
    });
  }

  // Scales each unit's incoming weights down to a norm of at most `bound`.
  void bound_norms(T bound, Member member) const {
    for (const StageSpec& stage : model_.stages) {
      if (stage.kind != "affine") continue;
      const Tensor& tensor = stage.tensors[0];
      const Matrix<T> weights = tensor.in(model_.parameters);
      if (tensor.transposed) {
        bound_rows(weights, Range{0, tensor.rows}.part(member.rank, member.size), bound);
      } else {
        const Range units = Range{0, tensor.columns}.part(member.rank, member.size, kLineItems<T>);
        for (Index first = units.begin; first < units.end; first += kRowVectors * kLanes<T>) {
          with_constant<kRowVectors>(vectors_for<T>(units.end - first), [&](auto vectors) {
            bound_columns<vectors()>(weights.from(0, first), tensor.rows, bound);
          });
        }
      }
    }
  }

 private:
  // Chunks are fixed, so that sums over them do not depend on the team.
  static constexpr Index kChunkItems = 1024;
  struct Chunk {
    const Tensor* tensor;
    Range rows;
    [[nodiscard]] Index offset() const { return tensor->offset + rows.begin * tensor->stride; }
    [[nodiscard]] Index size() const { return rows.size() * tensor->stride; }
  };

  template <class Body>
  void for_each_chunk(Member member, const Body& body) const {
    const Range mine = Range{0, std::ssize(chunks_)}.part(member.rank, member.size);
    for (Index which = mine.begin; which < mine.end; ++which) body(chunks_[which], which);
  }

  static void bound_rows(Matrix<T> weights, Range rows, T bound) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const auto norm = static_cast<T>(std::sqrt(sum_of_squares(weights.at(row), weights.stride)));
      if (norm <= bound) continue;
      std::for_each_n(weights.at(row), weights.stride, [=](T& item) { item *= bound / norm; });
    }
  }

  template <int Vectors>
  static void bound_columns(Matrix<T> weights, Index rows, T bound) {
    std::array<Vec<T>, Vectors> factors;
    factors.fill(Vec<T>(0));
    for (Index row = 0; row < rows; ++row) {
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) {
        const Vec<T> weight = load(weights.at(row, v * kLanes<T>));
        factors[v] = fma(weight, weight, factors[v]);
      }
    }
    bool within = true;
    for (Vec<T>& factor : factors) {
      factor = bound / max(sqrt(factor), Vec<T>(bound));
      within = within && all(factor == 1);
    }
    for (Index row = within ? 0 : rows; row-- > 0;) {
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) {
        T* weight = weights.at(row, v * kLanes<T>);
        store(weight, load(weight) * factors[v]);
      }
    }
  }

  const Model<T>& model_;
  std::vector<Chunk> chunks_;
  std::vector<double> squares_;
};

}  // namespace fusemlp
