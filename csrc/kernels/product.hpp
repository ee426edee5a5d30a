// Matrix products that store nothing themselves. They pass their finished sums to an epilogue,
// which is a function that applies an activation or an optimizer while the sums are in registers or
// in L1.
#pragma once

#include <cstdint>

#include "base/matrix.hpp"

namespace fusemlp {

// Two 16-bit or four 8-bit integers that are neighbours along the depth of a product.
using Word = std::int32_t;

// A factor of a product: a stored matrix, or its transpose.
template <class T>
struct Operand {
  Matrix<T> stored;
  bool transposed = false;
};

// Describes some rows and columns of A B, whose sums have `depth` terms. The columns start at a
// multiple of the vector length.
template <class T>
struct Product {
  Operand<T> a;
  Operand<T> b;
  Range rows;
  Range columns;
  Index depth;
  // If this is given, the sums start from it and not from zero.
  Matrix<T> begun{};
};

// Finished sums, and their place in the whole product.
template <class T>
struct Block {
  Matrix<T> sums;
  Range rows;
  Range columns;
};

// The matrices that an epilogue touches at (row, column), which a product prefetches.
template <class T>
struct Footprint {
  Index stride = 0;
  const T* written = nullptr;
  const T* read = nullptr;
  // The epilogue also writes `others` more matrices, which start here and lie `other_step` apart.
  const T* other = nullptr;
  Index others = 0;
  Index other_step = 0;
  // If this is set, a sum of zero changes nothing, so the epilogue may be skipped for it.
  bool ignores_zero = false;
};

template <class T>
struct Tiles;

template <class T>
using BlockFunction = void (*)(const void* context, const Block<T>& block);

// What is done with finished sums. `function` runs on a tile's sums in L1. A cheap operation also
// has `tiles` of its own, in which it runs on the registers.
template <class T>
struct Epilogue {
  using Context = Epilogue;

  BlockFunction<T> function;
  const void* context;
  Footprint<T> footprint{};
  const Tiles<T>* tiles = nullptr;

  void operator()(const Block<T>& block) const { function(context, block); }
};

// The most cache lines of a row that any kernel covers at a time.
constexpr Index kPanelLines = 8;
// This many rows pass over one panel of B, so that their partial sums stay in L2.
constexpr Index kBlockRows = machine::kL2Share / (kPanelLines * kCacheLine);
// The depth of a dense panel of B, which is at most 4 cache lines wide and must stay in L2 too.
constexpr Index kDenseDepth = machine::kL2Share / (4 * kCacheLine);

// Bit k of a row's mask is set where A is not zero at depth k of those 64.
using Mask = std::uint64_t;
constexpr Index kMaskDepth = 64;

// The stride of the masks of some rows, which are written a vector at a time.
constexpr Index mask_stride(Index rows) {
  return padded_stride<Mask>(std::min(rows, kBlockRows) + kLineItems<float>);
}

// One thread's working memory, for products whose A is at most `rows` by `width`. With
// `transposes`, A may also be `width` by `rows`.
template <class T>
struct Scratch {
  Scratch(Index rows, Index width, bool transposes)
      : partial(std::min(transposes ? std::max(rows, width) : rows, kBlockRows) * kPanelLines *
                kLineItems<T>),
        packed(std::min(std::max(rows, width), kDenseDepth) * kPanelLines * kLineItems<T>),
        masks(std::max(ceil_div(width, kMaskDepth) * mask_stride(rows),
                       transposes ? ceil_div(rows, kMaskDepth) * mask_stride(width) : 0)) {}

  Buffer<T> partial;
  Buffer<T> packed;
  Buffer<Mask> masks;
  // Skipping the zeros of A hides a NaN or an infinity in B.
  bool skips_zeros = true;
};

// Computes a product. It adds each sum's terms in order of depth, whichever kernel it picks.
template <class T>
void multiply(const Product<T>& product, const Epilogue<T>& epilogue, Scratch<T>& scratch);

// Computes A B^T as dot products of rows. That suits a result too narrow to fill a vector, and an A
// too short to pay for transposing B. The order of a sum is fixed, but is not that of multiply().
template <class T>
void multiply_by_dots(Matrix<T> a, Matrix<T> b, Range rows, Range columns, Index depth,
                      const Epilogue<T>& epilogue);

// Transposes `from` (rows x columns) into `to` (columns x rows), with zeros in the padding.
template <class T>
void transpose(Matrix<T> from, Index rows, Index columns, Matrix<T> to);

}  // namespace fusemlp
