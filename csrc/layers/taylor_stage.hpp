// The base of the stages that exist only in a network of Taylor polynomials.
#pragma once

#include "kernels/taylor.hpp"
#include "layers/kinds.hpp"

namespace fusemlp {

// A subclass works on one point at a time, and gets the first of its rows.
template <class T, class Derived>
class TaylorStage : public Stage<T> {
 public:
  using Stage<T>::Stage;

  [[gnu::flatten]] void forward(const Pass& /*pass*/, const Slice& slice,
                                Workspace<T>& /*workspace*/) final {
    for (Index first = slice.rows.begin; first < slice.rows.end; first += this->terms_)
      static_cast<Derived*>(this)->forward_point(first);
  }

  [[gnu::flatten]] void backward(const Pass& /*pass*/, const Slice& slice,
                                 Workspace<T>& /*workspace*/) final {
    for (Index first = slice.rows.begin; first < slice.rows.end; first += this->terms_)
      static_cast<Derived*>(this)->backward_point(first);
  }

  // No evaluator runs a tangent pass through such a network.
  void tangent(const Pass& /*pass*/, Range /*rows*/, Workspace<T>& /*workspace*/) final {}

 protected:
  // Calls body(term, column) for each vector of each term, the highest term first.
  template <class Body>
  [[gnu::always_inline]] void for_each_term(Index width, const Body& body) const {
    for (Index term = this->terms_ - 1; term >= 0; --term) {
      for (Index column = 0; column < width; column += kLanes<T>) body(term, column);
    }
  }

  // Returns one vector of a term of a b. Each operand is a function from a term to its vector.
  [[nodiscard]] Vec<T> product(Index term, const auto& a, const auto& b) const {
    return sum_of_products(this->taylor_[term].product, a, b);
  }

  // Returns one vector of a term of the gradient by a, given the gradient by a b.
  [[nodiscard]] Vec<T> back_through(Index term, const auto& gradient, const auto& b) const {
    return sum_of_products(this->taylor_[term].transposed, gradient, b);
  }
};

}  // namespace fusemlp
