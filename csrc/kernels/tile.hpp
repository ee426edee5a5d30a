// The two micro-kernels of C = A B: a dense register tile, and one row that skips A's zeros.
//
// Both add a sum's terms one by one in order of depth. A term whose factor from A is zero changes
// nothing, so the two kernels, at any tile size, give the same bits. Their items are floats,
// doubles or words of integers.
#pragma once

#include <bit>

#include "kernels/product.hpp"
#include "kernels/vector.hpp"

namespace fusemlp {

// The type of the results of a product whose items have the type T.
template <class T>
using Real = std::conditional_t<std::is_same_v<T, Word>, float, T>;

// The step of a product of floats. kernels/integer_dots.hpp has those of integers.
struct FloatMultiplyAdd {
  static constexpr std::array kRows = kTileRows;
  static constexpr int kVectors = kTileVectors;
  // A multiply-add whose sums are too large by an excess, which it can compute, cannot skip zeros.
  static constexpr bool kHasExcess = false;

  template <class V>
  [[gnu::always_inline]] static V add(V left, V right, V sum) {
    return fma(left, right, sum);
  }
};

// What turns sums of integers into floats. The rows count from the panel's first, and the columns
// from the product's.
struct Steps {
  const float* of_rows = nullptr;
  const float* of_columns = nullptr;
  // The multiply-add computes a sum's excess from these.
  const Word* row_terms = nullptr;
  const Word* column_terms = nullptr;
};

[[gnu::always_inline]] inline Vec<float> scaled_sums(Vec<Word> sums, float row_step,
                                                     const float* column_steps) {
  return xsimd::batch_cast<float>(sums) * row_step * load(column_steps);
}

// The part of a product that one kernel call covers: some rows, a few vectors, a slice of depth.
template <class T>
struct Panel {
  const T* a = nullptr;  // A at the first row and depth
  Index row_step = 0;
  Index depth_step = 0;
  Matrix<T> b{};  // B at the first depth and column
  Index depth = 0;
  Range rows;
  Index column = 0;
  // Partial sums are kept here between slices of depth, row after row.
  T* partial = nullptr;
  // This is set if an earlier slice has left partial sums.
  bool resume = false;
  // This is set for the last slice of depth.
  bool finish = false;
  // This is set if the result is too large to stay in this core's cache, or is shared.
  bool is_large = false;
  Footprint<Real<T>> footprint;
  Steps steps;
};

// The accumulators of one tile, which stay in registers.
template <class T, int Rows, int Vectors, class MultiplyAdd>
class Sums {
 public:
  [[gnu::always_inline]] Sums(const Panel<T>& panel, Index row)
      : partial_(panel.partial + (row - panel.rows.begin) * kWidth), row_(row) {
    if (panel.resume) {
#pragma GCC unroll 32
      for (int i = 0; i < kCount; ++i) sums_[i] = load(partial_ + i * kLanes<T>);
    } else if constexpr (MultiplyAdd::kHasExcess) {
      const Word* row_terms = panel.steps.row_terms + (row - panel.rows.begin);
      const Word* column_terms = panel.steps.column_terms + panel.column;
#pragma GCC unroll 32
      for (int i = 0; i < kCount; ++i) {
        const int v = i % Vectors;
        sums_[i] = MultiplyAdd::minus_excess(row_terms[i / Vectors],
                                             load(column_terms + v * kLanes<T>), v);
      }
    } else {
#pragma GCC unroll 32
      for (int i = 0; i < kCount; ++i) sums_[i] = Vec<T>(0);
    }
  }

  // Adds the outer product of a column of A and a row of B.
  [[gnu::always_inline]] void add(const T* a, Index row_step, const T* b) {
    std::array<Vec<T>, Vectors> right;
#pragma GCC unroll 16
    for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes<T>);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const Vec<T> left(a[r * row_step]);
#pragma GCC unroll 16
      for (int v = 0; v < Vectors; ++v) {
        sums_[r * Vectors + v] = MultiplyAdd::add(left, right[v], sums_[r * Vectors + v]);
      }
    }
  }

  // Adds two outer products at once, from a panel of B whose rows have no padding.
  [[gnu::always_inline]] void add_two(const T* a, const Panel<T>& panel, const T* b) {
    std::array<std::array<Vec<T>, 2>, Vectors> right;
#pragma GCC unroll 16
    for (int v = 0; v < Vectors; ++v)
      right[v] = {load(b + v * kLanes<T>), load(b + (Vectors + v) * kLanes<T>)};
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const T* items = a + r * panel.row_step;
      const std::array left{Vec<T>(items[0]), Vec<T>(items[panel.depth_step])};
#pragma GCC unroll 16
      for (int v = 0; v < Vectors; ++v) {
        sums_[r * Vectors + v] = MultiplyAdd::add_two(left, right[v], sums_[r * Vectors + v], v);
      }
    }
  }

  // Prefetches what the epilogue of a later tile reads and writes, while this tile's sums are made.
  [[gnu::always_inline]] void prefetch_for_epilogue(const Panel<T>& panel) const {
    const Footprint<Real<T>>& footprint = panel.footprint;
    if (!panel.finish || !panel.is_large) return;
    const Index row = row_ + std::max<Index>(Rows, 4);
    if (row + Rows > panel.rows.end) return;
    const Index first = row * footprint.stride + panel.column;
    for (Index at = first; at < first + Rows * footprint.stride; at += footprint.stride) {
      if (footprint.read != nullptr) fetch<0>(footprint.read + at);
      if (footprint.written != nullptr) fetch<1>(footprint.written + at);
      for (Index which = 0; which < footprint.others; ++which) {
        fetch<1>(footprint.other + which * footprint.other_step + at);
      }
    }
  }

  // Stores the sums for the next slice of depth. After the last slice, it applies the epilogue in
  // registers, or stores the sums at `finished` for an epilogue that runs in L1.
  template <class Operation>
  [[gnu::always_inline]] void store_or_finish(const Panel<T>& panel, const Operation& epilogue,
                                              Real<T>* finished) const {
    if constexpr (std::is_same_v<T, Word>) {
      if (!panel.finish) return spill(partial_);
      const float* row_steps = panel.steps.of_rows + (row_ - panel.rows.begin);
      const float* column_steps = panel.steps.of_columns + panel.column;
#pragma GCC unroll 32
      for (int i = 0; i < kCount; ++i) {
        store(finished + i * kLanes<T>, scaled_sums(sums_[i], row_steps[i / Vectors],
                                                    column_steps + i % Vectors * kLanes<T>));
      }
    } else if (!panel.finish || std::is_same_v<Operation, Epilogue<T>>) {
      spill(panel.finish ? finished : partial_);
    } else if constexpr (!std::is_same_v<Operation, Epilogue<T>>) {
#pragma GCC unroll 32
      for (int i = 0; i < kCount; ++i) {
        epilogue(row_ + i / Vectors, panel.column + i % Vectors * kLanes<T>, sums_[i]);
      }
    }
  }

 private:
  static constexpr int kCount = Rows * Vectors;
  static constexpr Index kWidth = Vectors * kLanes<T>;

  template <int ToWrite>
  [[gnu::always_inline]] static void fetch(const Real<T>* row) {
#pragma GCC unroll 8
    for (Index at = 0; at < kWidth; at += kLineItems<T>) __builtin_prefetch(row + at, ToWrite);
  }

  [[gnu::always_inline]] void spill(T* to) const {
#pragma GCC unroll 32
    for (int i = 0; i < kCount; ++i) store(to + i * kLanes<T>, sums_[i]);
  }

  std::array<Vec<T>, kCount> sums_;
  T* partial_;
  Index row_;
};

// Collects finished rows in L1 for an epilogue that does not run in registers. The processor idles
// at the end of each call of an epilogue, so a call takes several tiles.
template <class T, int Vectors>
class FinishedRows {
 public:
  explicit FinishedRows(Index row) : rows_{row, row} {}

  [[nodiscard]] Real<T>* free_space() { return sums_.data() + rows_.size() * kWidth; }

  // Accepts `count` rows that were written to free_space(), and flushes if as many again would not
  // fit.
  template <class Operation>
  [[gnu::always_inline]] void add(Index count, const Panel<T>& panel, const Operation& epilogue) {
    rows_.end += count;
    if ((rows_.size() + count) * Vectors > kVectors) flush(panel, epilogue, rows_.end);
  }

  template <class Operation>
  [[gnu::always_inline]] void flush(const Panel<T>& panel, const Operation& epilogue,
                                    Index next_row) {
    if constexpr (std::is_same_v<Operation, Epilogue<Real<T>>>) {
      if (panel.finish && !rows_.empty())
        epilogue({{sums_.data(), kWidth}, rows_, {panel.column, panel.column + kWidth}});
    }
    rows_ = {next_row, next_row};
  }

 private:
  static constexpr Index kVectors = 64;  // 4 KB at most
  static constexpr Index kWidth = Vectors * kLanes<T>;

  alignas(kCacheLine) std::array<Real<T>, kVectors * kLanes<T>> sums_;
  Range rows_;
};

// Covers the panel's rows from `row` on with tiles of Rows. Returns the first row that is left.
// The arguments are copied because a vector store may alias anything that has an address.
template <int Rows, int Vectors, class T, class Operation, class MultiplyAdd>
[[gnu::noinline]] Index dense_tiles(const Panel<T>& shared, Index row, const void* context) {
  const Panel<T> panel = shared;
  const Operation epilogue(*static_cast<const typename Operation::Context*>(context));
  FinishedRows<T, Vectors> finished(row);
  for (; row + Rows <= panel.rows.end; row += Rows) {
    Sums<T, Rows, Vectors, MultiplyAdd> sums(panel, row);
    sums.prefetch_for_epilogue(panel);
    const T* a = panel.a + (row - panel.rows.begin) * panel.row_step;
    const T* b = panel.b.data;
    Index left = panel.depth;
    if constexpr (requires { MultiplyAdd::add_two; }) {
      for (; left > 1; left -= 2, a += 2 * panel.depth_step, b += 2 * panel.b.stride)
        sums.add_two(a, panel, b);
    }
#pragma GCC unroll 2
    for (; left > 0; --left) {
      // A transposed A uses each cache line in only two tiles, and its stride defeats the hardware
      // prefetcher.
      if constexpr (Vectors <= 2) __builtin_prefetch(a + 2 * kLineItems<T>, 0, 2);
      sums.add(a, panel.row_step, b);
      a += panel.depth_step;
      b += panel.b.stride;
    }
    sums.store_or_finish(panel, epilogue, finished.free_space());
    finished.add(Rows, panel, epilogue);
  }
  finished.flush(panel, epilogue, row);
  return row;
}

// Covers the panel one row at a time, and adds only the terms whose bit is set in `masks`.
template <int Vectors, class T, class Operation, class MultiplyAdd>
void skipping_rows(const Panel<T>& shared, Matrix<Mask> masks, const void* context) {
  const Panel<T> panel = shared;
  const Operation epilogue(*static_cast<const typename Operation::Context*>(context));
  const bool may_skip_row =
      panel.depth <= kMaskDepth &&
      (panel.finish ? !panel.resume && panel.footprint.ignores_zero : panel.resume);
  const T* a = panel.a;
  FinishedRows<T, Vectors> finished(panel.rows.begin);
  for (Index row = panel.rows.begin; row < panel.rows.end; ++row, a += panel.row_step) {
    const Mask* word = masks.data++;
    if (may_skip_row && *word == 0) {
      finished.flush(panel, epilogue, row + 1);
      continue;
    }
    Sums<T, 1, Vectors, MultiplyAdd> sums(panel, row);
    sums.prefetch_for_epilogue(panel);
    for (Index first = 0; first < panel.depth; first += kMaskDepth, word += masks.stride) {
      // Clang's code is faster with these out of the loop, and with the mask updated first.
      const T* left = a + first * panel.depth_step;
      const T* right = panel.b.at(first);
      for (Mask mask = *word; mask != 0;) {
        const Index depth = std::countr_zero(mask);
        mask &= mask - 1;
        const T* b = right + depth * panel.b.stride;
        // An integer product is faster if its loads have no index, so `b` gets a register.
        if constexpr (std::is_same_v<T, Word>) asm("" : "+r"(b));
        sums.add(left + depth * panel.depth_step, 0, b);
      }
    }
    sums.store_or_finish(panel, epilogue, finished.free_space());
    finished.add(1, panel, epilogue);
  }
  finished.flush(panel, epilogue, panel.rows.end);
}

// Both kernels with one operation compiled in, for panels that are 1, 2, ... vectors wide.
template <class T>
struct Tiles {
  std::array<Index (*)(const Panel<T>&, Index, const void*), kTileRows.size()> dense;
  std::array<void (*)(const Panel<T>&, Matrix<Mask>, const void*), kRowVectors> skipping;
};

template <class T, class Operation, class MultiplyAdd = FloatMultiplyAdd>
constexpr Tiles<T> kTiles =
    []<int... Dense, int... Skipping>(std::integer_sequence<int, Dense...>,
                                      std::integer_sequence<int, Skipping...>) {
      Tiles<T> tiles{
          {dense_tiles<MultiplyAdd::kRows[Dense], Dense + 1, T, Operation, MultiplyAdd>...}, {}};
      if constexpr (!MultiplyAdd::kHasExcess)
        tiles.skipping = {skipping_rows<Skipping + 1, T, Operation, MultiplyAdd>...};
      return tiles;
    }(std::make_integer_sequence<int, MultiplyAdd::kVectors>{},
      std::make_integer_sequence<int, kRowVectors>{});

// Makes an Operation from its context, and calls it as operation(row, column, sum) on each vector.
template <class T, class Operation>
[[gnu::flatten]] void run_on_block(const void* context, const Block<T>& block) {
  const Operation operation(*static_cast<const typename Operation::Context*>(context));
  // No store can alias this copy, so it stays in registers.
  const Block<T> own = block;
  for_each_vector<T>({0, own.rows.size()}, own.columns.size(), [&](Index row, Index column) {
    operation(own.rows.begin + row, own.columns.begin + column, load(own.sums.at(row, column)));
  });
}

}  // namespace fusemlp
