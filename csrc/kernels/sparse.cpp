// The forward and weight-gradient products of a sparse batch.
#include "kernels/sparse.hpp"

#include "kernels/vector.hpp"

namespace fusemlp {
namespace {

template <class T>
void add_scaled(T factor, const T* from, Index count, T* to) {
  for (Index i = 0; i < count; i += kLanes<T>) {
    store(to + i, fma(Vec<T>(factor), load(from + i), load(to + i)));
  }
}

// Starts to fetch the weights of some entries, which are seldom in any cache.
template <class T>
void prefetch(const SparseRow<T>& entries, Range wanted, const Operand<T>& w, Range columns) {
  const Index step = w.transposed ? 1 : kLineItems<T>;
  for (Index entry = wanted.begin; entry < wanted.end; ++entry) {
    const Index input = entries.columns[entry];
    for (Index unit = columns.begin; unit < columns.block(columns.begin, 4 * step).end;
         unit += step) {
      __builtin_prefetch(w.transposed ? w.stored.at(unit, input) : w.stored.at(input, unit));
    }
  }
}

template <int Vectors, class T>
void sum_weights(const SparseRow<T>& entries, Range wanted, Matrix<T> w, T* to) {
  std::array<Vec<T>, Vectors> sums;
  sums.fill(Vec<T>(0));
  for (Index entry = wanted.begin; entry < wanted.end; ++entry) {
    const Index input = entries.columns[entry];
    const Vec<T> value(entries.values[entry]);
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      sums[v] = fma(value, load(w.at(input, v * kLanes<T>)), sums[v]);
    }
  }
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) store(to + v * kLanes<T>, sums[v]);
}

}  // namespace

template <class T>
void multiply_sparse(std::span<const SparseRow<T>> x, const Operand<T>& w, Range rows, Range inputs,
                     Range all_columns, const Epilogue<T>& epilogue) {
  constexpr int kVectors = 8;
  alignas(kCacheLine) std::array<T, 4 * kVectors * kLanes<T>> sums;
  const auto entries_of = [&](Index row) {
    return Range{x[row].first_from(inputs.begin), x[row].first_from(inputs.end)};
  };
  for (Index first = all_columns.begin; first < all_columns.end; first += std::ssize(sums)) {
    const Range columns = all_columns.block(first, std::ssize(sums));
    const Index vectors = vectors_for<T>(columns.size());
    Range next = rows.empty() ? Range{} : entries_of(rows.begin);
    for (Index row = rows.begin; row < rows.end; ++row) {
      const SparseRow<T>& entries = x[row];
      const Range wanted = next;
      if (row + 1 < rows.end) prefetch(x[row + 1], next = entries_of(row + 1), w, columns);
      if (w.transposed) {
        std::fill_n(sums.begin(), vectors * kLanes<T>, T{0});
        for (Index unit = columns.begin; unit < columns.end; ++unit) {
          std::array<T, kLanes<T>> lanes{};
          for (Index entry = wanted.begin; entry < wanted.end; ++entry) {
            const Index input = entries.columns[entry];
            T& lane = lanes[input % kLanes<T>];
            lane = lane_fma(entries.values[entry], *w.stored.at(unit, input), lane);
          }
          sums[unit - first] = reduce_add(load(lanes.data()));
        }
      }
      for (Index v = 0; !w.transposed && v < vectors; v += kVectors) {
        with_constant<kVectors>(vectors - v, [&](auto count) {
          const Index at = v * kLanes<T>;
          sum_weights<count()>(entries, wanted, w.stored.from(0, first + at), &sums[at]);
        });
      }
      epilogue({{sums.data(), 0}, {row, row + 1}, columns});
    }
  }
}

template <class T>
void multiply_sparse_transposed(std::span<const SparseRow<T>> x, Matrix<T> d, Index units,
                                Range all_inputs, bool transposed, const Epilogue<T>& epilogue,
                                SparseScratch<T>& scratch) {
  const Matrix<T> sums = scratch.sums;
  for (std::size_t row = 0; row < x.size(); ++row) {
    scratch.next_entry[row] = x[row].first_from(all_inputs.begin);
  }
  for (Index first = all_inputs.begin; first < all_inputs.end; first += scratch.inputs) {
    const Range inputs = all_inputs.block(first, scratch.inputs);
    for (Index row = 0; row < std::ssize(x); ++row) {
      Index& entry = scratch.next_entry[row];
      for (; entry < x[row].count && x[row].columns[entry] < inputs.end; ++entry) {
        const Index input = x[row].columns[entry] - first;
        const T value = x[row].values[entry];
        if (transposed) {
          for (Index unit = 0; unit < units; ++unit) {
            *sums.at(unit, input) = lane_fma(*d.at(row, unit), value, *sums.at(unit, input));
          }
        } else {
          add_scaled(value, d.at(row), units, sums.at(input));
          scratch.touched[input] = 1;
        }
      }
    }
    if (transposed) {
      epilogue({sums, {0, units}, inputs});
      std::fill(sums.data, sums.at(units), T{0});
      continue;
    }
    for (Index input = 0; input < inputs.size(); ++input) {
      const Range row{first + input, first + input + 1};
      if (std::exchange(scratch.touched[input], 0) != 0) {
        epilogue({sums.from(input, 0), row, {0, units}});
        std::fill_n(sums.at(input), sums.stride, T{0});
      } else if (!epilogue.footprint.ignores_zero) {
        epilogue({{scratch.zeros.data, 0}, row, {0, units}});
      }
    }
  }
}

template decltype(multiply_sparse<float>) multiply_sparse<float>;
template decltype(multiply_sparse_transposed<float>) multiply_sparse_transposed<float>;
template decltype(multiply_sparse<double>) multiply_sparse<double>;
template decltype(multiply_sparse_transposed<double>) multiply_sparse_transposed<double>;

}  // namespace fusemlp
