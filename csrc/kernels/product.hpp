// C = A B with an epilogue: cuts the product into panels that suit the caches, and picks a kernel.
#pragma once

#include "kernels/nonzeros.hpp"
#include "kernels/transpose.hpp"

namespace fusemlp {

template <class T>
struct Operand {
  Matrix<T> stored;
  bool transposed = false;
};

// The given rows and columns of A B. The columns start at a multiple of the vector length.
template <class T>
struct Product {
  Operand<T> a;
  Operand<T> b;
  Range rows;
  Range columns;
  Index depth;
};

// Rows that pass over one panel of B. Their waiting sums take at most 256 KB, a part of L2.
constexpr Index kBlockRows = 512;
// The depth of a dense panel of B, which is then at most 256 KB too.
constexpr Index kDenseDepth = 1024;

// One thread's working memory for products of at most the given size.
template <class T>
struct Scratch {
  Scratch(Index rows, Index depth)
      : partial(std::min(rows, kBlockRows) * kRowVectors * kLanes<T>),
        packed(std::min(depth, kDenseDepth) * kRowVectors * kLanes<T>),
        masks(ceil_div(depth, kMaskDepth), std::min(rows, kBlockRows) + kLanes<T>) {}

  Aligned<T> partial;
  Aligned<T> packed;
  Buffer<Mask> masks;
};

// Whether skipping A's zeros is the faster way, from estimates in cycles for one row of A.
template <class T>
bool skipping_pays(const Product<T>& product, bool ignores_zero) {
  const Index vectors = vectors_for<T>(product.columns.size());
  if (product.rows.size() * product.depth * vectors < 256) return false;
  const auto real = [](Index count) { return static_cast<float>(count); };
  const float depth = real(product.depth);
  const float panels = real(ceil_div(vectors, kRowVectors));
  // Two multiply-adds start each cycle, and a sum can take its next term after 4 cycles. Skipping
  // loads a vector for each one, and the processor overlaps its rows only a little.
  const float latency = 4 * real(ceil_div(vectors, kTileVectors)) / real(product.rows.size());
  const float dense = depth * std::max(0.54F * real(vectors), latency);
  const float terms = depth * std::max(real(vectors) / 2 + 0.8F * panels, 3.5F * panels);
  // Each slice moves its sums and ends on a branch that cannot be predicted.
  const float slices = real(ceil_div(product.depth, kMaskDepth));
  const float fixed = slices * panels * 20 + 2 * depth / real(kLanes<T>);
  // A row that is all zeros needs no epilogue either, which costs about 2 cycles a vector.
  const float epilogue = ignores_zero ? 2 * real(vectors) : 0;
  if (fixed >= dense + epilogue) return false;
  const Range depths{0, product.depth};
  const float density = product.a.transposed
                            ? sampled_density(product.a.stored, depths, product.rows)
                            : sampled_density(product.a.stored, product.rows, depths);
  return fixed + density * terms + std::min(density * depth, 1.F) * epilogue < dense + epilogue;
}

// B's panel as rows of vectors: transposed if need be, and packed if `crowded`.
template <class T>
Matrix<T> panel_of_b(const Operand<T>& b, Range depths, Range columns, bool crowded, T* room) {
  const Matrix<T> packed{room, vectors_for<T>(columns.size()) * kLanes<T>};
  if (b.transposed) {
    transpose(b.stored.from(columns.begin, depths.begin), columns.size(), depths.size(), packed);
    return packed;
  }
  const Matrix<T> in_place = b.stored.from(depths.begin, columns.begin);
  if (!crowded) return in_place;
  copy_rows(in_place, {0, depths.size()}, columns.size(), packed);
  return packed;
}

// Calls kernel(panel, vectors, first depth) for each panel of the rows, at most Vectors wide.
template <int Vectors, class T, class Kernel>
void for_each_panel(const Product<T>& product, Range rows, Index slice_depth, Scratch<T>& scratch,
                    const Kernel& kernel) {
  const Matrix<T> a = product.a.stored;
  const Index row_step = product.a.transposed ? 1 : a.stride;
  const Index depth_step = product.a.transposed ? a.stride : 1;
  const Index panels = ceil_div(vectors_for<T>(product.columns.size()), Vectors);
  // Rows of B that lie pages apart overrun the TLB unless a kernel reads many vectors of each, in
  // order. Packing them pays once enough rows of A share the copy.
  const bool is_scattered = slice_depth == kMaskDepth || Vectors * kVectorBytes < 4 * kCacheLine;
  const bool packs =
      is_scattered && rows.size() >= 96 && product.b.stored.stride * Index{sizeof(T)} > 2048;
  for (Index which = 0; which < panels; ++which) {
    const Range columns = product.columns.part(which, panels, kLanes<T>);
    Range depths;
    do {
      depths = Range{0, product.depth}.block(depths.end, slice_depth);
      const Panel<T> panel{
          .a = a.data + rows.begin * row_step + depths.begin * depth_step,
          .row_step = row_step,
          .depth_step = depth_step,
          .b = panel_of_b(product.b, depths, columns, packs, scratch.packed.data()),
          .depth = depths.size(),
          .rows = rows,
          .column = columns.begin,
          .partial = scratch.partial.data(),
          .resume = depths.begin > 0,
          .finish = depths.end == product.depth,
          .is_large = product.rows.size() * product.columns.size() > 4096};
      with_constant<Vectors>(vectors_for<T>(columns.size()),
                             [&](auto vectors) { kernel(panel, vectors, depths.begin); });
    } while (depths.end < product.depth);
  }
}

template <class T, class Epilogue>
void multiply(const Product<T>& product, const Epilogue& epilogue, Scratch<T>& scratch) {
  if (product.rows.empty() || product.columns.empty()) return;
  const bool skip = skipping_pays(product, epilogue.footprint.ignores_zero);
  for (Range rows{0, product.rows.begin}; rows.end < product.rows.end;) {
    rows = product.rows.block(rows.end, kBlockRows);
    if (skip) {
      if (product.a.transposed) {
        mask_columns(product.a.stored, product.depth, rows, scratch.masks);
      } else {
        mask_rows(product.a.stored, rows, product.depth, scratch.masks);
      }
      // A slice of B stays in L1 for all the rows. A single row has none to share it with.
      const Index slice_depth = rows.size() == 1 ? kDenseDepth : kMaskDepth;
      for_each_panel<kRowVectors>(
          product, rows, slice_depth, scratch, [&](const auto& panel, auto vectors, Index first) {
            skipping_rows<vectors()>(panel, scratch.masks.from(first / kMaskDepth, 0), epilogue);
          });
    } else {
      for_each_panel<kTileVectors>(
          product, rows, kDenseDepth, scratch, [&](const auto& panel, auto vectors, Index) {
            dense_tiles<kTileRows[vectors() - 1], vectors()>(panel, rows.begin, epilogue);
          });
    }
  }
}

}  // namespace fusemlp
