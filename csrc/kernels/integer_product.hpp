// Products of float32 matrices that are computed on integers, at two or four times the rate.
//
// Each row of A and each column of B is rounded to whole multiples of a step of its own. The steps
// are so large that no 32-bit sum can overflow. The sums are exact, so their order does not matter,
// and a finished sum is multiplied by its two steps before it goes to the epilogue.
#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "kernels/sparse.hpp"

namespace fusemlp {

// Says which integer kernels run. All give the same bits, and tests use this to reach each. Any but
// the first is replaced by it on a processor without VNNI or DotProd.
enum class DotPolicy : std::uint8_t { kPlain, kFastest, kFused, kWinograd };
inline std::atomic<DotPolicy> dot_policy = DotPolicy::kFastest;
// Tests set this, to reach the integer kernels at sizes where they would not pay.
inline std::atomic<bool> always_rounds = false;

bool uses_fused_dots();

// Training rounds no product that is deeper. The integers shrink with the root of the depth, and
// here they are typically 256.
constexpr Index kDeepestRounded = 16384;

// One thread's memory for rounded operands.
struct IntegerScratch {
  IntegerScratch() = default;
  // For products whose A is at most `rows` by `width`. With `trains`, A may also be `width` by
  // `rows`, and B is rounded too.
  IntegerScratch(Index rows, Index width, bool trains);

  Buffer<Word> a;
  Buffer<float> row_steps;
  Buffer<Word> row_terms;
  Buffer<Word> b;
  Buffer<float> column_steps;
  Buffer<Word> column_terms;
  // A part of a transposed operand is rounded into this, in the order in which it is stored.
  Buffer<Word> untransposed;
};

// The sizes of a whole product, of which each thread may compute a part.
struct ProductSize {
  Index rows;
  Index columns;
  Index depth;
  bool transposes_b = false;
};

// The choice between floats and integers rests on this many rows at the start of the batch.
constexpr Index kSampledRows = 4;

// Estimates the share of nonzeros in a batch.
float density_of(Matrix<float> batch, Index rows, Index columns);

// Estimates, from a few units, whether rounding would change a layer's sums by under 1/256
// of how much they differ between rows. It would not if the inputs had very different units, or a
// large offset, for which the weights make up.
bool rounding_is_precise(Matrix<float> batch, Index rows, Matrix<float> weights, Index inputs);

// Says whether rows that were rounded with these steps are within a factor of 256 in size, leaving
// out rows of zeros. In the weights' gradient a huge row would round the others away, although it
// might have no gradient itself, as with a sample weight of 0.
bool rows_are_alike(std::span<const float> steps);

// Says whether multiply_in_16_bits() is expected to be faster than multiply(), if that share of A
// is not zero. The answer changes the bits of a result, so it depends on the processor but never on
// the threads.
bool rounding_pays(const ProductSize& size, float density);

// Computes a product after scaling each row of A and each column of B to a Euclidean length of
// about 2^15, and rounding. By the Cauchy-Schwarz inequality, no sum then exceeds about 2^30. The
// step of each row of A is written to `row_steps`, if that is given.
void multiply_in_16_bits(const Product<float>& product, const Epilogue<float>& epilogue,
                         Scratch<float>& scratch, IntegerScratch& integers,
                         float* row_steps = nullptr);

// Python's description of a matrix of weights that has been rounded for serving.
struct QuantizedSpec {
  // This is a packed matrix with a row for each input. A weight is its integer times its unit's
  // step and its input's factor.
  const std::int16_t* integers;
  Index inputs;
  Index units;
  const float* steps;
  const float* input_factors;
  // Each row of inputs is rounded to 8 or 16 bits, in at most `levels` steps from its least to its
  // greatest item at 8 bits, and from zero to its largest magnitude at 16.
  int input_bits;
  float levels;
};

// A matrix of weights that has been rounded for serving, in the layout that the tiles read.
class QuantizedWeights {
 public:
  explicit QuantizedWeights(const QuantizedSpec& spec);

  // These compute some rows and columns of X W. Dense and sparse rows give the same bits.
  void multiply(Matrix<float> x, Range rows, Range columns, const Epilogue<float>& epilogue,
                Scratch<float>& scratch, IntegerScratch& integers) const;
  void multiply(std::span<const SparseRow<float>> x, Range rows,
                const Epilogue<float>& epilogue) const;

  [[nodiscard]] Index depth_in_words() const { return ceil_div(inputs_ * bits_, 32); }
  [[nodiscard]] Index bytes() const { return depth_in_words() * units_ * kBytes<Word>; }

 private:
  // Returns the words of some columns, which lie together in memory.
  [[nodiscard]] Matrix<Word> panel(Range columns) const;
  template <int Bits>
  void multiply_sparse_row(const SparseRow<float>& entries, Index row,
                           const Epilogue<float>& epilogue) const;

  Index inputs_;
  Index units_;
  int bits_;
  float levels_;
  std::vector<Range> panels_;
  Buffer<Word> words_;
  Buffer<Word> column_sums_;
  Buffer<float> steps_;
  Buffer<float> input_factors_;
};

}  // namespace fusemlp
