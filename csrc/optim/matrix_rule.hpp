// A rule that sees a layer's whole gradient, once that has been stored, and not item by item.
#pragma once

#include <memory>
#include <span>

#include "optim/updater.hpp"
#include "parallel/team.hpp"

namespace fusemlp {

template <class T>
class MatrixRule {
 public:
  // Null if the rule declares no matrices. `slots` has `slot_items` items.
  static std::unique_ptr<MatrixRule> make(const RuleSpec& spec, std::span<const Tensor> tensors,
                                          T* slots, Index slot_items);
  virtual ~MatrixRule() = default;

  // For each tensor, whether this rule updates it. The elementwise rule gets the others.
  [[nodiscard]] virtual const std::vector<bool>& claims() const = 0;

  virtual void make_room(Index team) = 0;

  // Every thread of the team calls it. It applies `factor` times the gradient, which it may change.
  virtual void apply(T* gradient, T factor, const Updater<T>& updater, Worker& worker) = 0;
};

}  // namespace fusemlp
