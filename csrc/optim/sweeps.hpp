// Passes over all the parameters, for the options that cannot be fused into a product.
#pragma once

#include "optim/updater.hpp"
#include "parallel/team.hpp"

namespace fusemlp {

// Each thread of a team calls these for its own share. They leave frozen tensors alone.
template <class T>
class Sweeps {
 public:
  explicit Sweeps(std::vector<Tensor> tensors);

  // After a barrier, squares() and norm() describe all that was measured.
  void measure(const T* flat, bool weights_only, Rank rank);
  [[nodiscard]] double squares() const;
  [[nodiscard]] double norm() const;

  // Applies `factor` times the sum of the stored gradients, which are the first `count` rows. It
  // leaves out the tensors that are marked as `skipped`.
  void apply(Matrix<T> gradients, Index count, T factor, const Updater<T>& updater, Rank rank,
             const std::vector<bool>* skipped = nullptr) const;

  // average += share * (parameters - average)
  void blend(const T* parameters, T* average, T share, Rank rank) const;

  // Scales each unit's incoming weights down to a norm of at most `bound`.
  void bound_norms(T* parameters, double bound, Rank rank) const;

 private:
  // Some rows of a tensor. Chunks are fixed, so that sums over them do not depend on the team.
  struct Chunk {
    const Tensor* tensor;
    Range rows;
    Range items;  // of the flat array
    double squares = 0;
    double norm = 0;  // which may be finite where the squares are not
  };

  std::vector<Tensor> tensors_;
  std::vector<Chunk> chunks_;
};

}  // namespace fusemlp
