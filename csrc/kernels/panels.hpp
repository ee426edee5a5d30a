// Cuts a product, of floats or of integers, into panels that suit the caches, and runs tiles on
// them.
#pragma once

#include "kernels/nonzeros.hpp"
#include "kernels/tile.hpp"

namespace fusemlp {

// The times of the two kernels' multiply-adds, over that of a float's.
struct StepCosts {
  float dense = 1;
  float skipping = 1;
};

// Estimates of the cycles that one row of A takes in each of the two kernels.
struct RowCycles {
  RowCycles(Index rows, Index vectors, Index depth, Index lanes, bool ignores_zero,
            StepCosts costs = {})
      : depth(real(depth)), epilogue(ignores_zero ? real(machine::kCheapVector * vectors) : 0) {
    using namespace machine;
    const float panels = real(ceil_div(vectors, kRowVectors));
    const float latency = kMultiplyAddLatency * real(ceil_div(vectors, kTileVectors)) / real(rows);
    dense = real(depth) * std::max(kDenseTerm * costs.dense * real(vectors), latency) + epilogue;
    // Skipping loads a vector for each multiply-add, and the processor overlaps its rows only a
    // little.
    terms = real(depth) * std::max(costs.skipping * real(vectors) / kMultiplyAddsPerCycle +
                                       kSkippingOverhead * panels,
                                   kSkippingLatency * panels);
    fixed = real(ceil_div(depth, kMaskDepth)) * panels * kSkippingSlice +
            kCheapVector * real(depth) / real(lanes);
  }

  static float real(Index count) { return static_cast<float>(count); }

  [[nodiscard]] float skipping(float density) const {
    return fixed + density * terms + std::min(density * depth, 1.F) * epilogue;
  }
  [[nodiscard]] float least(float density) const { return std::min(dense, skipping(density)); }

  float depth;
  // If the epilogue ignores zeros, a row that is all zeros saves this too.
  float epilogue;
  float dense;
  float terms;
  float fixed;
};

// Says whether skipping A's zeros is the faster way.
template <class T>
bool skipping_pays(const Product<T>& product, bool ignores_zero, StepCosts costs = {}) {
  const Index vectors = vectors_for<T>(product.columns.size());
  if (product.rows.size() * product.depth * vectors < 256) return false;
  const RowCycles cycles(product.rows.size(), vectors, product.depth, kLanes<T>, ignores_zero,
                         costs);
  if (cycles.fixed >= cycles.dense) return false;
  const Range depths{0, product.depth};
  const float density = product.a.transposed
                            ? sampled_density(product.a.stored, depths, product.rows)
                            : sampled_density(product.a.stored, product.rows, depths);
  return cycles.skipping(density) < cycles.dense;
}

// Computes at most kBlockRows rows of a product, with the given multiply-add.
template <class T, class MultiplyAdd = FloatMultiplyAdd>
class PanelLoop {
 public:
  // `is_large` and `steps` are as in Panel.
  PanelLoop(const Product<T>& product, const Epilogue<Real<T>>& epilogue, Scratch<Real<T>>& scratch,
            bool is_large, const Steps& steps = {})
      : product_(product),
        epilogue_(epilogue),
        masks_{scratch.masks.data, mask_stride(product.rows.size())},
        panel_{.row_step = product.a.transposed ? 1 : product.a.stored.stride,
               .depth_step = product.a.transposed ? product.a.stored.stride : 1,
               .rows = product.rows,
               .partial = reinterpret_cast<T*>(scratch.partial.data),
               .is_large = is_large,
               .footprint = epilogue.footprint,
               .steps = steps} {
    if constexpr (std::is_floating_point_v<T>) {
      if (epilogue.tiles == nullptr) return;
      tiles_ = epilogue.tiles;
      context_ = epilogue.context;
    }
  }

  // In both kernels, panel_of_b(depths, columns) returns that part of B as rows of vectors. It is
  // called for all the depths of some columns in turn.
  template <class PanelOfB>
  void run_dense(Index slice_depth, const PanelOfB& panel_of_b) {
    for_each_panel(MultiplyAdd::kVectors, slice_depth, panel_of_b, [&](Index vectors, Index) {
      const Range rows = panel_.rows;
      const bool is_short = rows.size() < MultiplyAdd::kRows[vectors - 1];
      const Index row =
          is_short ? rows.begin : tiles_->dense[vectors - 1](panel_, rows.begin, context_);
      with_constant<MultiplyAdd::kVectors>(vectors, [&](auto width) { short_tile<width()>(row); });
    });
  }

  template <class PanelOfB>
  void run_skipping(const PanelOfB& panel_of_b) {
    if (product_.a.transposed) {
      mask_columns(product_.a.stored, product_.depth, panel_.rows, masks_);
    } else {
      mask_rows(product_.a.stored, panel_.rows, product_.depth, masks_);
    }
    // A slice of B stays in L1 for all the rows. A single row has none to share it with.
    const Index slice_depth = panel_.rows.size() == 1 ? kDenseDepth : kMaskDepth;
    for_each_panel(kRowVectors, slice_depth, panel_of_b, [&](Index vectors, Index first) {
      tiles_->skipping[vectors - 1](panel_, masks_.from(first / kMaskDepth, 0), context_);
    });
  }

 private:
  // Sets `panel_` to each panel in turn, and calls kernel(its vectors, its first depth).
  template <class PanelOfB, class Kernel>
  void for_each_panel(Index most_vectors, Index slice_depth, const PanelOfB& panel_of_b,
                      const Kernel& kernel) {
    const Index panels = ceil_div(vectors_for<T>(product_.columns.size()), most_vectors);
    const T* a = product_.a.stored.data + panel_.rows.begin * panel_.row_step;
    for (Index which = 0; which < panels; ++which) {
      const Range columns = product_.columns.part(which, panels, kLanes<T>);
      const Index vectors = vectors_for<T>(columns.size());
      const bool is_begun = product_.begun.data != nullptr;
      if (is_begun) {
        copy_rows<T>(product_.begun.from(panel_.rows.begin, columns.begin), {0, panel_.rows.size()},
                     columns.size(), {panel_.partial, vectors * kLanes<T>});
      }
      Range depths;
      do {
        depths = Range{0, product_.depth}.block(depths.end, slice_depth);
        panel_.a = a + depths.begin * panel_.depth_step;
        panel_.b = panel_of_b(depths, columns);
        panel_.depth = depths.size();
        panel_.column = columns.begin;
        panel_.resume = depths.begin > 0 || is_begun;
        panel_.finish = depths.end == product_.depth;
        kernel(vectors, depths.begin);
      } while (depths.end < product_.depth);
    }
  }

  // Covers the rows that are too few for a whole tile. To keep the code small, these tiles call the
  // epilogue through its pointer.
  template <int Vectors>
  void short_tile(Index row) const {
    if (row == panel_.rows.end) return;
    with_constant<MultiplyAdd::kRows[Vectors - 1] - 1>(panel_.rows.end - row, [&](auto height) {
      dense_tiles<height(), Vectors, T, Epilogue<Real<T>>, MultiplyAdd>(panel_, row, &epilogue_);
    });
  }

  const Product<T>& product_;
  const Epilogue<Real<T>>& epilogue_;
  const Tiles<T>* tiles_ = &kTiles<T, Epilogue<Real<T>>, MultiplyAdd>;
  const void* context_ = &epilogue_;
  Matrix<Mask> masks_;
  Panel<T> panel_;
};

// The depth of a dense panel. A narrow tile takes a line or less from each row of B, and of a
// transposed A. Unless those are packed, prefetching misses them, so they must stay in L1.
inline Index dense_depth(bool transposes_a, bool packs_b) {
  if (kTileVectors > 2) return kDenseDepth;
  if (transposes_a) return kMaskDepth;
  return packs_b ? kDenseDepth : 2 * kMaskDepth;
}

// Says whether a result is too large to stay in this core's cache.
inline bool is_large_result(Range rows, Range columns) {
  return rows.size() * columns.size() > 4096;
}

}  // namespace fusemlp
