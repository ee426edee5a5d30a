// The interface of an optimizer, such as SOAP, that needs a layer's whole gradient at once.
#pragma once

#include <memory>
#include <span>

#include "optim/updater.hpp"
#include "parallel/team.hpp"

namespace fusemlp {

template <class T>
class MatrixRule {
 public:
  // Returns null if the rule declares no matrices. `slots` has `slot_items` items.
  static std::unique_ptr<MatrixRule> make(const RuleSpec& spec, std::span<const Tensor> tensors,
                                          T* slots, Index slot_items);
  virtual ~MatrixRule() = default;

  // Says for each tensor whether this rule updates it. The elementwise rule gets the others.
  [[nodiscard]] virtual const std::vector<bool>& updated_tensors() const = 0;

  // Allocates the working memory for a team of this size.
  virtual void reserve(Index team) = 0;

  // Applies `factor` times the gradient, which it may overwrite. Every thread of the team calls it.
  virtual void apply(T* gradient, T factor, const Updater<T>& updater, Worker& worker) = 0;
};

}  // namespace fusemlp
