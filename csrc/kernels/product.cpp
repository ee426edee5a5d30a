// Products of floats: picks a kernel, and packs B where that pays.
#include "kernels/panels.hpp"

namespace fusemlp {
namespace {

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

}  // namespace

template <class T>
void multiply(const Product<T>& product, const Epilogue<T>& epilogue, Scratch<T>& scratch) {
  if (product.rows.empty() || product.columns.empty()) return;
  const bool skips = scratch.skips_zeros && skipping_pays(product, epilogue.footprint.ignores_zero);
  const bool is_far = product.b.stored.stride * kBytes<T> > machine::kFarStride;
  // A long stride does not slow a kernel that reads many vectors of each row of B in order. For
  // other kernels, packing pays once enough rows of A share the copy.
  const bool is_scattered = skips || kTileVectors * kVectorBytes < 4 * kCacheLine;
  Product<T> block = product;
  for (Index first = product.rows.begin; first < product.rows.end; first += kBlockRows) {
    block.rows = product.rows.block(first, kBlockRows);
    const bool packs = is_scattered && is_far && block.rows.size() >= 96;
    const auto panel = [&](Range depths, Range columns) {
      return panel_of_b(product.b, depths, columns, packs, scratch.packed.data);
    };
    PanelLoop<T> loop(block, epilogue, scratch, is_large_result(product.rows, product.columns));
    if (skips) {
      loop.run_skipping(panel);
    } else {
      loop.run_dense(dense_depth(product.a.transposed, product.b.transposed || is_far), panel);
    }
  }
}

template void multiply(const Product<float>&, const Epilogue<float>&, Scratch<float>&);
template void multiply(const Product<double>&, const Epilogue<double>&, Scratch<double>&);

}  // namespace fusemlp
