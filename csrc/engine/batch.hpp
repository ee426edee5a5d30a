// The buffers in which a batch goes through a network.
#pragma once

#include "engine/network.hpp"
#include "layers/head.hpp"

namespace fusemlp {

// A network with its buffers, and the targets, sample weights and costs of one batch's rows.
template <class T>
struct Batch {
  Batch(const ModelSpec& model, Index rows, Index target_width, bool input_gradient,
        std::size_t sparse_nodes)
      : network(model, rows, input_gradient, sparse_nodes),
        targets(rows, target_width),
        weights(rows),
        costs(rows) {
    std::fill_n(weights.data, rows, T{1});
  }

  [[nodiscard]] HeadBatch<T> for_head(Matrix<T> results, double gradient_scale) {
    return {network.output().value, targets,    results,
            weights.data,           costs.data, static_cast<T>(gradient_scale)};
  }

  Network<T> network;
  Buffer<T> targets;
  Buffer<T> weights;
  Buffer<T> costs;
};

// What a thread needs to run its share of a batch.
template <class T>
struct ThreadScratch {
  // `batch_rows` chooses the cost's kernel, which affects rounding.
  ThreadScratch(const Network<T>& network, const CostSpec& cost, Index outputs, Index batch_rows)
      : workspace(network.make_workspace()), head(cost, outputs, batch_rows) {}

  Workspace<T> workspace;
  Head<T> head;
};

// Copies rows of a batch to a matrix without padding, in which the batch starts at row `first`.
template <class T>
void copy_out(Matrix<T> from, Range rows, Index width, void* to, Index first = 0) {
  T* packed = static_cast<T*>(to) + first * width;
  // A call of memmove costs as much as a few items do.
  if (width > 4) {
    for (Index row = rows.begin; row < rows.end; ++row)
      std::copy_n(from.at(row), width, packed + row * width);
    return;
  }
  for (Index column = 0; column < width; ++column) {
    for (Index row = rows.begin; row < rows.end; ++row)
      packed[row * width + column] = *from.at(row, column);
  }
}

}  // namespace fusemlp
