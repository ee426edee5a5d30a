// Cuts a product into panels that suit the caches, and picks a kernel.
#include "kernels/nonzeros.hpp"
#include "kernels/tile.hpp"

namespace fusemlp {
namespace {

// Whether skipping A's zeros is the faster way, from estimates in cycles for one row of A.
template <class T>
bool skipping_pays(const Product<T>& product, bool ignores_zero) {
  using namespace machine;
  const Index vectors = vectors_for<T>(product.columns.size());
  if (product.rows.size() * product.depth * vectors < 256) return false;
  const auto real = [](Index count) { return static_cast<float>(count); };
  const float depth = real(product.depth);
  const float panels = real(ceil_div(vectors, kRowVectors));
  const float latency =
      kMultiplyAddLatency * real(ceil_div(vectors, kTileVectors)) / real(product.rows.size());
  const float dense = depth * std::max(kDenseTerm * real(vectors), latency);
  // Skipping loads a vector for each multiply-add, and the processor overlaps its rows only a
  // little.
  const float terms =
      depth * std::max(real(vectors) / kMultiplyAddsPerCycle + kSkippingOverhead * panels,
                       kSkippingLatency * panels);
  const float slices = real(ceil_div(product.depth, kMaskDepth));
  const float fixed = slices * panels * kSkippingSlice + kCheapVector * depth / real(kLanes<T>);
  // A row that is all zeros needs no epilogue either.
  const float epilogue = ignores_zero ? real(kCheapVector * vectors) : 0;
  if (fixed >= dense + epilogue) return false;
  const Range depths{0, product.depth};
  const float density = product.a.transposed
                            ? sampled_density(product.a.stored, depths, product.rows)
                            : sampled_density(product.a.stored, product.rows, depths);
  return fixed + density * terms + std::min(density * depth, 1.F) * epilogue < dense + epilogue;
}

// The depth of a dense panel. A narrow tile takes a line or less from each row of B, and of a
// transposed A. Unless those are packed, prefetching misses them, so they must stay in L1.
template <class T>
Index dense_depth(const Product<T>& product) {
  if (kTileVectors > 2) return kDenseDepth;
  if (product.a.transposed) return kMaskDepth;
  const bool is_packed =
      product.b.transposed || product.b.stored.stride * kBytes<T> > machine::kFarStride;
  return is_packed ? kDenseDepth : 2 * kMaskDepth;
}

// Returns a panel of B as rows of vectors. It is copied to `buffer` if B is transposed, or if
// `packs` is set.
template <class T>
Matrix<T> panel_of_b(const Operand<T>& b, Range depths, Range columns, bool packs, T* buffer) {
  const Matrix<T> packed{buffer, vectors_for<T>(columns.size()) * kLanes<T>};
  if (b.transposed) {
    transpose(b.stored.from(columns.begin, depths.begin), columns.size(), depths.size(), packed);
    return packed;
  }
  const Matrix<T> in_place = b.stored.from(depths.begin, columns.begin);
  if (!packs) return in_place;
  copy_rows(in_place, {0, depths.size()}, columns.size(), packed);
  return packed;
}

// Calls kernel(panel, vectors, first depth) for each panel of the rows, at most Vectors wide.
template <int Vectors, class T, class Kernel>
void for_each_panel(const Product<T>& product, Range rows, Index slice_depth,
                    const Footprint<T>& footprint, Scratch<T>& scratch, const Kernel& kernel) {
  const Matrix<T> a = product.a.stored;
  const Index panels = ceil_div(vectors_for<T>(product.columns.size()), Vectors);
  // A long stride does not slow a kernel that reads many vectors of each row of B in order. For
  // other kernels, packing pays once enough rows of A share the copy.
  const bool is_scattered = slice_depth == kMaskDepth || Vectors * kVectorBytes < 4 * kCacheLine;
  const bool packs = is_scattered && rows.size() >= 96 &&
                     product.b.stored.stride * kBytes<T> > machine::kFarStride;
  Panel<T> panel{.row_step = product.a.transposed ? 1 : a.stride,
                 .depth_step = product.a.transposed ? a.stride : 1,
                 .rows = rows,
                 .partial = scratch.partial.data,
                 .is_large = product.rows.size() * product.columns.size() > 4096,
                 .footprint = footprint};
  for (Index which = 0; which < panels; ++which) {
    const Range columns = product.columns.part(which, panels, kLanes<T>);
    Range depths;
    do {
      depths = Range{0, product.depth}.block(depths.end, slice_depth);
      panel.a = a.data + rows.begin * panel.row_step + depths.begin * panel.depth_step;
      panel.b = panel_of_b(product.b, depths, columns, packs, scratch.packed.data);
      panel.depth = depths.size();
      panel.column = columns.begin;
      panel.resume = depths.begin > 0;
      panel.finish = depths.end == product.depth;
      kernel(panel, vectors_for<T>(columns.size()), depths.begin);
    } while (depths.end < product.depth);
  }
}

// Covers the rows that are too few for a whole tile. To keep the code small, these tiles call the
// epilogue through its pointer.
template <int Vectors, class T>
void short_tile(const Panel<T>& panel, Index row, const Epilogue<T>& epilogue) {
  if (row == panel.rows.end) return;
  with_constant<kTileRows[Vectors - 1] - 1>(panel.rows.end - row, [&](auto height) {
    dense_tiles<height(), Vectors, T, Epilogue<T>>(panel, row, &epilogue);
  });
}

}  // namespace

template <class T>
void multiply(const Product<T>& product, const Epilogue<T>& epilogue, Scratch<T>& scratch) {
  if (product.rows.empty() || product.columns.empty()) return;
  const Footprint<T>& footprint = epilogue.footprint;
  const Tiles<T>& tiles = epilogue.tiles != nullptr ? *epilogue.tiles : kTiles<T, Epilogue<T>>;
  const void* context = epilogue.tiles != nullptr ? epilogue.context : &epilogue;
  const bool skip = scratch.skips_zeros && skipping_pays(product, footprint.ignores_zero);
  for (Range rows{0, product.rows.begin}; rows.end < product.rows.end;) {
    rows = product.rows.block(rows.end, kBlockRows);
    if (!skip) {
      for_each_panel<kTileVectors>(
          product, rows, dense_depth(product), footprint, scratch,
          [&](const Panel<T>& panel, Index vectors, Index) {
            const bool is_short = rows.size() < kTileRows[vectors - 1];
            const Index row =
                is_short ? rows.begin : tiles.dense[vectors - 1](panel, rows.begin, context);
            with_constant<kTileVectors>(
                vectors, [&](auto width) { short_tile<width()>(panel, row, epilogue); });
          });
      continue;
    }
    const Matrix<Mask> masks{scratch.masks.data, mask_stride(rows.size())};
    if (product.a.transposed) {
      mask_columns(product.a.stored, product.depth, rows, masks);
    } else {
      mask_rows(product.a.stored, rows, product.depth, masks);
    }
    // A slice of B stays in L1 for all the rows. A single row has none to share it with.
    const Index slice_depth = rows.size() == 1 ? kDenseDepth : kMaskDepth;
    for_each_panel<kRowVectors>(product, rows, slice_depth, footprint, scratch,
                                [&](const Panel<T>& panel, Index vectors, Index first) {
                                  tiles.skipping[vectors - 1](
                                      panel, masks.from(first / kMaskDepth, 0), context);
                                });
  }
}

template void multiply(const Product<float>&, const Epilogue<float>&, Scratch<float>&);
template void multiply(const Product<double>&, const Epilogue<double>&, Scratch<double>&);

}  // namespace fusemlp
