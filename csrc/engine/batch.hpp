// Room for one batch: a network's buffers, and the targets, weights and costs of its rows.
#pragma once

#include "engine/network.hpp"

namespace fusemlp {

template <class T>
struct Batch {
  Batch(const Model<T>& model, Index rows, Index target_width, Backward backward, bool sparse)
      : network(model, rows, backward, sparse),
        targets(rows, target_width),
        weights(rows + kLanes<T>, 1),
        costs(rows) {}

  [[nodiscard]] HeadBatch<T> for_head(Matrix<T> results, double gradient_scale) {
    return {network.output().value, targets,      results,
            weights.data(),         costs.data(), static_cast<T>(gradient_scale)};
  }

  Network<T> network;
  Buffer<T> targets;
  Aligned<T> weights;
  Aligned<T> costs;
};

// What each thread has to itself.
template <class T>
struct Hand {
  // `batch_rows` is as for Head.
  Hand(const Network<T>& network, const CostSpec& cost, Index outputs, Index batch_rows)
      : workspace(network.make_workspace()), head(cost, outputs, batch_rows) {}

  std::unique_ptr<Workspace<T>> workspace;
  Head<T> head;
};

}  // namespace fusemlp
