// The product of serving, whose weights were rounded beforehand. Each row of inputs is rounded by
// its own extremes, so no row's result depends on another row or on the instruction set.
#include "kernels/panels.hpp"
#include "kernels/rounding.hpp"

namespace fusemlp {
namespace {

// Returns the step between the integers of a row whose items, and zero, lie from `least` to `most`.
template <class Number>
Number step_for(Number least, Number most, int bits, float levels) {
  const float share = 1 / levels;
  const Number step = bits == 8 ? most * share - least * share : xsimd::max(most, -least) * share;
  return xsimd::max(step, Number(std::numeric_limits<float>::min()));
}

// Returns the float of each lane whose bits are the greater, as integers of this type. Beside a
// negative float, that is the lesser float if they are unsigned. Beside a positive one, it is the
// greater float if they are signed. Unlike min() and max(), one of the two keeps any NaN.
template <class Bits>
constexpr auto kByBits = [](Vec<float> x, Vec<float> y) {
  return xsimd::bitwise_cast<float>(
      max(xsimd::bitwise_cast<Bits>(x), xsimd::bitwise_cast<Bits>(y)));
};

// Rounds each row of x, times the inputs' factors, into the scratch.
template <int Bits>
void round_inputs(Matrix<float> x, Index rows, Index inputs, const float* factors, float levels,
                  Matrix<Word> to, IntegerScratch& integers) {
  using Integer = std::conditional_t<Bits == 8, std::uint8_t, std::uint16_t>;
  const auto lesser = kByBits<std::uint32_t>;
  const auto greater = kByBits<std::int32_t>;
  for (Index first = 0; first < rows; first += kLanes<float>) {
    const Index count = std::min(kLanes<float>, rows - first);
    Square<float> leasts;
    Square<float> mosts;
    for (Index row = 0; row < kLanes<float>; ++row) {
      Vec<float> least(-0.F);
      Vec<float> most(0);
      const Index width = row < count ? inputs : 0;
#pragma GCC unroll 2
      for (Index at = 0; at < width; at += kLanes<float>) {
        const Vec<float> items = load(x.at(first + row, at)) * load(factors + at);
        least = lesser(least, items);
        most = greater(most, items);
      }
      leasts[row] = least;
      mosts[row] = most;
    }
    const Vec<float> least = reduce_each<float>(leasts, lesser);
    const Vec<float> most = reduce_each<float>(mosts, greater);
    const Vec<float> step = step_for(least, most, Bits, levels);
    std::array<float, kLanes<float>> inverses;
    store(inverses.data(), exact_quotient(1, step));
    // x - x is zero unless x is NaN or infinite.
    store(integers.row_steps.data + first, step + (least - least) + (most - most));
    Word* zero_points = integers.row_terms.data + first;
    const Vec<Word> raised = xsimd::bitwise_cast<Word>(-least * load(inverses.data()) + kRounder);
    store(zero_points, Bits == 8 ? (raised & 0xFF) + kByteOffset : Vec<Word>(0));
    for (Index row = 0; row < count; ++row) {
      const float* items = x.at(first + row);
      const float inverse = inverses[row];
      round_items<Integer>(inputs, zero_points[row], to.at(first + row),
                           [=](Index i) { return load(items + i) * load(factors + i) * inverse; });
    }
  }
}

// Multiplies one row by some columns. A tile of one row has too few independent sums to hide their
// latency, so this splits each sum into parts, which changes nothing in exact arithmetic.
template <int Vectors, class Dot>
void multiply_one_row(const Product<Word>& product, const Steps& steps,
                      const Epilogue<float>& epilogue) {
  constexpr int kParts = 8 / Vectors;
  const Index first = product.columns.begin;
  const Word* a = product.a.stored.at(product.rows.begin);
  const Matrix<Word> b = product.b.stored;
  std::array<Vec<Word>, static_cast<std::size_t>(kParts) * Vectors> sums;
  sums.fill(Vec<Word>(0));
  const auto add = [&](Index depth, int i) {
    sums[i] = Dot::add(Vec<Word>(a[depth]), load(b.at(depth, i % Vectors * kLanes<Word>)), sums[i]);
  };
  Index depth = 0;
  for (; depth + kParts <= product.depth; depth += kParts) {
#pragma GCC unroll 8
    for (int i = 0; i < kParts * Vectors; ++i) add(depth + i / Vectors, i);
  }
  for (; depth < product.depth; ++depth) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) add(depth, v);
  }
#pragma GCC unroll 8
  for (int i = Vectors; i < kParts * Vectors; ++i) sums[i % Vectors] += sums[i];
  alignas(kCacheLine) std::array<float, Vectors * kLanes<float>> finished;
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) {
    const Index at = v * kLanes<Word>;
    // At 16 bits the zero point is 0, and so is this.
    sums[v] += Dot::minus_excess(*steps.row_terms, load(steps.column_terms + first + at), v);
    store(finished.data() + at,
          scaled_sums(sums[v], *steps.of_rows, steps.of_columns + first + at));
  }
  epilogue({{finished.data(), 0}, product.rows, product.columns});
}

}  // namespace

QuantizedWeights::QuantizedWeights(const QuantizedSpec& spec)
    : inputs_(spec.inputs),
      units_(spec.units),
      bits_(spec.input_bits),
      levels_(spec.levels),
      words_(depth_in_words() * vectors_for<Word>(units_) * kLanes<Word>),
      column_sums_(units_),
      steps_(units_),
      input_factors_(inputs_) {
  std::copy_n(spec.steps, units_, steps_.data);
  std::copy_n(spec.input_factors, inputs_, input_factors_.data);
  const Index panels = ceil_div(vectors_for<Word>(units_), kTileVectors);
  const Index per_word = 32 / bits_;
  for (Index which = 0; which < panels; ++which) {
    const Range columns = panels_.emplace_back(Range{0, units_}.part(which, panels, kLanes<Word>));
    const Matrix<Word> words = panel(columns);
    const unsigned mask = (1U << bits_) - 1;
    for (Index input = 0; input < inputs_; ++input) {
      const std::int16_t* from = spec.integers + input * units_ + columns.begin;
      Word* to = words.at(input / per_word);
      Word* sums = column_sums_.data + columns.begin;
      const auto shift = static_cast<unsigned>(input % per_word * bits_);
#pragma omp simd
      for (Index i = 0; i < columns.size(); ++i) {
        to[i] |= static_cast<Word>((from[i] & mask) << shift);
        sums[i] += from[i];
      }
    }
  }
}

Matrix<Word> QuantizedWeights::panel(Range columns) const {
  return {words_.data + columns.begin * depth_in_words(),
          vectors_for<Word>(columns.size()) * kLanes<Word>};
}

void QuantizedWeights::multiply(Matrix<float> x, Range rows, Range columns,
                                const Epilogue<float>& epilogue, Scratch<float>& scratch,
                                IntegerScratch& integers) const {
  if (rows.empty() || columns.empty()) return;
  const Matrix<Word> a{integers.a.data, padded_stride<Word>(depth_in_words())};
  const Steps steps{integers.row_steps.data, steps_.data, integers.row_terms.data,
                    column_sums_.data};
  const auto multiply_by = [&]<int Bits, bool Fused>(IntegerDot<Bits, Fused>) {
    round_inputs<Bits>(x.from(rows.begin, 0), rows.size(), inputs_, input_factors_.data, levels_, a,
                       integers);
    for (const Range stored : panels_) {
      const Range wanted{std::max(stored.begin, columns.begin), std::min(stored.end, columns.end)};
      if (wanted.empty()) continue;
      const Matrix<Word> b = panel(stored).from(0, wanted.begin - stored.begin);
      const Product<Word> product{{a.from(-rows.begin, 0)}, {b}, rows, wanted, depth_in_words()};
      using Dot = IntegerDot<Bits, Fused>;
      if (rows.size() == 1) {
        with_constant<kTileVectors>(vectors_for<Word>(wanted.size()), [&](auto vectors) {
          multiply_one_row<vectors(), Dot>(product, steps, epilogue);
        });
        continue;
      }
      PanelLoop<Word, Dot>(product, epilogue, scratch, false, steps)
          .run_dense(kDenseDepth, [&](Range depths, Range) { return b.from(depths.begin, 0); });
    }
  };
  bits_ == 8 ? with_integer_dot<8>(multiply_by) : with_integer_dot<16>(multiply_by);
}

void QuantizedWeights::multiply(std::span<const SparseRow<float>> x, Range rows,
                                const Epilogue<float>& epilogue) const {
  for (Index row = rows.begin; row < rows.end; ++row) {
    bits_ == 8 ? multiply_sparse_row<8>(x[row], row, epilogue)
               : multiply_sparse_row<16>(x[row], row, epilogue);
  }
}

template <int Bits>
void QuantizedWeights::multiply_sparse_row(const SparseRow<float>& entries, Index row,
                                           const Epilogue<float>& epilogue) const {
  const auto item = [&](Index i) {
    return entries.values[i] * input_factors_.data[entries.columns[i]];
  };
  float least = 0;
  float most = 0;
  float check = 0;  // x - x is zero unless x is NaN or infinite
  for (Index i = 0; i < entries.count; ++i) {
    least = std::min(least, item(i));
    most = std::max(most, item(i));
    check += item(i) - item(i);
  }
  const float step = step_for(least, most, Bits, levels_) + check;
  const float inverse = 1 / step;
  constexpr int kPerWord = 32 / Bits;
  alignas(kCacheLine) std::array<float, kTileVectors * kLanes<float>> finished;
  for (const Range columns : panels_) {
    const Matrix<Word> words = panel(columns);
    std::array<Vec<Word>, kTileVectors> sums;
    sums.fill(Vec<Word>(0));
    const Index vectors = vectors_for<Word>(columns.size());
    for (Index i = 0; i < entries.count; ++i) {
      const Vec<Word> left(
          static_cast<std::int16_t>(std::bit_cast<Word>(item(i) * inverse + kRounder)));
      const std::int32_t input = entries.columns[i];
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) {
        if (v >= vectors) break;
        const Vec<Word> right = load(words.at(input / kPerWord, v * kLanes<Word>));
        sums[v] += left * integers_at<Bits>(right, input % kPerWord);
      }
    }
    for (Index v = 0; v < vectors; ++v) {
      const Index at = v * kLanes<float>;
      store(finished.data() + at, scaled_sums(sums[v], step, steps_.data + columns.begin + at));
    }
    epilogue({{finished.data(), 0}, {row, row + 1}, columns});
  }
}

}  // namespace fusemlp
