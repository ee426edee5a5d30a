// Passes over all the parameters, for the options that cannot be fused into a product.
#pragma once

#include "optim/updater.hpp"
#include "parallel/team.hpp"

namespace fusemlp {

// Some items of the flat array, of which none may be less than the one `step` places before it.
struct AscendingRun {
  Range items;
  Index step;
};

// Runs passes over arrays that are laid out like the parameters, leaving frozen tensors alone. Each
// thread of a team calls a method with its own rank, and does its own share.
template <class T>
class ParameterPasses {
 public:
  explicit ParameterPasses(std::vector<Tensor> tensors);

  // Sums the squares of an array. After a barrier, squares() and norm() give the result.
  void measure(const T* flat, bool weights_only, Rank rank);
  [[nodiscard]] double squares() const;
  [[nodiscard]] double norm() const;

  // Gives the updater `factor` times the sum of `count` gradients, each of which is a row of
  // `gradients`. It leaves out the tensors for which `skipped` is true.
  void apply(Matrix<T> gradients, Index count, T factor, const Updater<T>& updater, Rank rank,
             const std::vector<bool>* skipped = nullptr) const;

  // Computes average += share * (parameters - average).
  void update_average(const T* parameters, T* average, T share, Rank rank) const;

  // Moves each parameter into its own range. A NaN stays.
  void clip(T* parameters, const T* lower, const T* upper, Rank rank) const;

  // Makes each run ascend. Two neighbours that are out of order meet about halfway.
  static void make_ascending(T* parameters, std::span<const AscendingRun> runs, Rank rank);

  // Scales each unit's incoming weights down to a norm of at most `bound`.
  void bound_norms(T* parameters, double bound, Rank rank) const;

 private:
  // Some rows of a tensor. Chunks are fixed, so that sums over them do not depend on the team.
  struct Chunk {
    const Tensor* tensor;
    Range rows;
    // The chunk's items lie here in the flat array.
    Range items;
    double squares = 0;
    // The norm may be finite where the sum of squares overflows.
    double norm = 0;
  };

  std::vector<Tensor> tensors_;
  std::vector<Chunk> chunks_;
};

}  // namespace fusemlp
