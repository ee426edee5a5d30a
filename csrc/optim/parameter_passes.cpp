// Norms, stored gradients, the moving average and the max-norm bound, a chunk of parameters at a
// time.
#include "optim/parameter_passes.hpp"

#include <limits>
#include <span>

#include "kernels/reductions.hpp"

namespace fusemlp {
namespace {

constexpr Index kChunkItems = 1024;

// Calls body(chunk) for this thread's chunks. Where a tensor has an owner, that thread takes it
// whole.
template <class Chunks, class Body>
void for_own_chunks(Chunks& chunks, Rank rank, const Body& body) {
  const Range mine = rank.tensor_owners != nullptr ? Range{0, std::ssize(chunks)}
                                                   : rank.part_of({0, std::ssize(chunks)});
  for (auto& chunk : std::span(chunks).subspan(mine.begin, mine.size())) {
    if (rank.tensor_owners == nullptr || rank.tensor_owners[chunk.tensor->number] == rank.index)
      body(chunk);
  }
}

// Bounds the norm of items that lie `step` apart. It is slow, but no square overflows.
template <class T>
[[gnu::noinline]] void bound_carefully(T* items, Index count, Index step, T bound) {
  const double norm = careful_norm(items, count, step);
  for (Index i = 0; norm > bound && i < count; ++i) {
    items[i * step] = static_cast<T>(items[i * step] / norm * bound);
  }
}

template <class T>
void bound_rows(Matrix<T> weights, Range rows, T bound) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    T* items = weights.at(row);
    const auto norm = static_cast<T>(std::sqrt(sum_of_squares(items, weights.stride)));
    if (!std::isfinite(norm)) {
      bound_carefully(items, weights.stride, 1, bound);
    } else if (norm > bound) {
      for (Index at = 0; at < weights.stride; at += kLanes<T>) {
        store(items + at, load(items + at) * (bound / norm));
      }
    }
  }
}

// Bounds the norm of each column. `width` is at most kRowVectors vectors.
template <class T>
void bound_columns(Matrix<T> weights, Index rows, Index width, T bound) {
  const Index vectors = vectors_for<T>(width);
  std::array<Vec<T>, kRowVectors> factors;
  factors.fill(Vec<T>(0));
  for (Index row = 0; row < rows; ++row) {
#pragma GCC unroll 16
    for (Index v = 0; v < kRowVectors; ++v) {
      if (v == vectors) break;
      const Vec<T> weight = load(weights.at(row, v * kLanes<T>));
      factors[v] = fma(weight, weight, factors[v]);
    }
  }
  bool within = true;
  for (Index v = 0; v < vectors; ++v) {
    const bool overflowed = any(isinf(factors[v]));
    for (Index lane = 0; overflowed && lane < kLanes<T>; ++lane) {
      bound_carefully(weights.at(0, v * kLanes<T> + lane), rows, weights.stride, bound);
    }
    factors[v] = overflowed ? Vec<T>(1) : bound / max(sqrt(factors[v]), Vec<T>(bound));
    within = within && all(factors[v] == 1);
  }
  for (Index row = within ? 0 : rows; row-- > 0;) {
    for (Index v = 0; v < vectors; ++v) {
      T* weight = weights.at(row, v * kLanes<T>);
      store(weight, load(weight) * factors[v]);
    }
  }
}

}  // namespace

template <class T>
ParameterPasses<T>::ParameterPasses(std::vector<Tensor> tensors) : tensors_(std::move(tensors)) {
  std::erase_if(tensors_, [](const Tensor& tensor) { return tensor.is_frozen; });
  for (const Tensor& tensor : tensors_) {
    const Index count = ceil_div(kChunkItems, tensor.stride);
    for (Index first = 0; first < tensor.rows; first += count) {
      const Range rows = Range{0, tensor.rows}.block(first, count);
      chunks_.push_back(
          {&tensor,
           rows,
           {tensor.offset + rows.begin * tensor.stride, tensor.offset + rows.end * tensor.stride}});
    }
  }
}

template <class T>
void ParameterPasses<T>::measure(const T* flat, bool weights_only, Rank rank) {
  for_own_chunks(chunks_, rank, [&](Chunk& chunk) {
    const T* items = flat + chunk.items.begin;
    const bool counts = weights_only ? chunk.tensor->is_weight : !chunk.tensor->is_statistic;
    const Index count = counts ? chunk.items.size() : 0;
    chunk.squares = sum_of_squares(items, count);
    chunk.norm =
        std::isfinite(chunk.squares) ? std::sqrt(chunk.squares) : careful_norm(items, count, 1);
  });
}

template <class T>
double ParameterPasses<T>::squares() const {
  double sum = 0;
  for (const Chunk& chunk : chunks_) sum += chunk.squares;
  return sum;
}

template <class T>
double ParameterPasses<T>::norm() const {
  if (const double sum = squares(); std::isfinite(sum)) return std::sqrt(sum);
  double norm = 0;
  for (const Chunk& chunk : chunks_) norm = std::hypot(norm, chunk.norm);
  return norm;
}

template <class T>
void ParameterPasses<T>::apply(Matrix<T> gradients, Index count, T factor,
                               const Updater<T>& updater, Rank rank,
                               const std::vector<bool>* skipped) const {
  // The sum overwrites a gradient that this thread wrote, and so has in its cache.
  T* sum = gradients.at(rank.index * count / rank.size);
  for_own_chunks(chunks_, rank, [&](const Chunk& chunk) {
    if (skipped != nullptr && (*skipped)[chunk.tensor->number]) return;
    const Index end = count == 1 && factor == 1 ? 0 : chunk.items.end;
    for (Index at = chunk.items.begin; at < end; at += kLanes<T>) {
      Vec<T> total = load(gradients.at(0, at));
      for (Index row = 1; row < count; ++row) total += load(gradients.at(row, at));
      store(sum + at, chunk.tensor->is_statistic ? total : total * factor);
    }
    const Tensor& tensor = *chunk.tensor;
    updater.for_tensor(tensor).epilogue()(
        {{sum + chunk.items.begin, tensor.stride}, chunk.rows, {0, tensor.columns}});
  });
}

template <class T>
void ParameterPasses<T>::update_average(const T* parameters, T* average, T share, Rank rank) const {
  for_own_chunks(chunks_, rank, [&](const Chunk& chunk) {
    const Range items = chunk.items;
    for (Index at = items.begin; at < items.end; at += kLanes<T>) {
      const Vec<T> old = load(average + at);
      store(average + at, fma(Vec<T>(share), load(parameters + at) - old, old));
    }
  });
}

template <class T>
void ParameterPasses<T>::clip(T* parameters, const T* lower, const T* upper, Rank rank) const {
  for_own_chunks(chunks_, rank, [&](const Chunk& chunk) {
    for (Index at = chunk.items.begin; at < chunk.items.end; at += kLanes<T>) {
      const Vec<T> value = load(parameters + at);
      const Vec<T> low = load(lower + at);
      const Vec<T> high = load(upper + at);
      store(parameters + at, select(value < low, low, select(value > high, high, value)));
    }
  });
}

template <class T>
void ParameterPasses<T>::make_ascending(T* parameters, std::span<const AscendingRun> runs,
                                        Rank rank) {
  const Range own = rank.part_of({0, std::ssize(runs)});
  for (const auto& [items, step] : runs.subspan(own.begin, own.size())) {
    for (Index at = items.end - step; at-- > items.begin;)
      parameters[at] = std::min(parameters[at], (parameters[at] + parameters[at + step]) / 2);
    for (Index at = items.begin + step; at < items.end; ++at)
      parameters[at] = std::max(parameters[at], parameters[at - step]);
  }
}

template <class T>
void ParameterPasses<T>::bound_norms(T* parameters, double bound, Rank rank) const {
  using Limits = std::numeric_limits<T>;
  const auto most = static_cast<T>(std::clamp<double>(bound, Limits::min(), Limits::max()));
  for (const Tensor& tensor : tensors_) {
    if (!tensor.is_weight) continue;
    const Matrix<T> weights = tensor.in(parameters);
    if (tensor.transposed) {
      bound_rows(weights, rank.part_of({0, tensor.rows}), most);
      continue;
    }
    constexpr Index kWidth = kRowVectors * kLanes<T>;
    const Range units = rank.part_of({0, tensor.columns}, kLineItems<T>);
    for (Index first = units.begin; first < units.end; first += kWidth) {
      bound_columns(weights.from(0, first), tensor.rows, units.block(first, kWidth).size(), most);
    }
  }
}

template class ParameterPasses<float>;
template class ParameterPasses<double>;

}  // namespace fusemlp
