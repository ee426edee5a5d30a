// The 16-bit product of training, which rounds both operands as it goes.
#include "base/platform.hpp"
#include "base/sums.hpp"
#include "kernels/panels.hpp"
#include "kernels/rounding.hpp"

namespace fusemlp {
namespace {

// A block of A has at most kBlockRows rows, and fewer if it would take more than this many words.
constexpr Index kBlockWords = 1 << 19;

Index block_rows_for(Index words) {
  return std::clamp<Index>(kBlockWords / words / 48 * 48, 48, kBlockRows / 48 * 48);
}

// The rounded B serves all the blocks of A if it has at most this many words.
constexpr Index kKeptWords = 1 << 21;
constexpr Index kPanelWords = kPanelLines * kLineItems<Word>;

void transpose_words(Matrix<Word> from, Index rows, Index columns, Matrix<Word> to) {
  transpose<float>({reinterpret_cast<float*>(from.data), from.stride}, rows, columns,
                   {reinterpret_cast<float*>(to.data), to.stride});
}

// Rounds some columns of B into a panel.
void round_panel(const Operand<float>& b, Index depth, Range columns, Matrix<Word> panel,
                 IntegerScratch& integers) {
  float* steps = integers.column_steps.data;
  if (!b.transposed) {
    return round_columns(b.stored.from(0, columns.begin), depth, columns.size(), panel,
                         steps + columns.begin);
  }
  const Index words = ceil_div(depth, 2);
  const Matrix<Word> rows{integers.untransposed.data, padded_stride<Word>(words)};
  for (Index first = columns.begin; first < columns.end; first += kLanes<Word>) {
    const Index count = columns.block(first, kLanes<Word>).size();
    round_rows(b.stored.from(first, 0), count, depth, rows, steps + first);
    transpose_words(rows, count, words, panel.from(0, first - columns.begin));
  }
}

// Rounds some rows of A. The result is indexed by the rows' own numbers. A tile would use only a
// part of each cache line of a transposed A, so that is transposed back.
Matrix<Word> round_block(const Operand<float>& a, Index depth, Range rows,
                         IntegerScratch& integers) {
  float* steps = integers.row_steps.data;
  const Index count = ceil_div(depth, 2);
  const Matrix<Word> words{integers.a.data, padded_stride<Word>(count)};
  if (a.transposed) {
    const Matrix<Word> columns{integers.untransposed.data, kPanelWords + kLineItems<Word>};
    for (Index first = 0; first < rows.size(); first += kPanelWords) {
      const Index width = std::min(kPanelWords, rows.size() - first);
      round_columns(a.stored.from(0, rows.begin + first), depth, width, columns, steps + first);
      transpose_words(columns, count, width, words.from(first, 0));
    }
    return words.from(-rows.begin, 0);
  }
  // The masks of nonzeros are made from whole vectors, so the padding must be zero.
  for (Index row = 0; row < rows.size(); ++row) {
    store(words.at(row, (vectors_for<Word>(count) - 1) * kLanes<Word>), Vec<Word>(0));
  }
  round_rows(a.stored.from(rows.begin, 0), rows.size(), depth, words, steps);
  return words.from(-rows.begin, 0);
}

// Sums the products of the words in each even row and the next, for each column.
void sum_pairs_in_columns(Matrix<Word> words, Index depth, Index columns, Word* terms) {
  for (Index at = 0; at < columns; at += kLanes<Word>) {
    store(terms + at, sum_terms<Vec<Word>>(depth / 2, [&](Index pair) {
            return WinogradDot::add(load(words.at(2 * pair, at)), load(words.at(2 * pair + 1, at)),
                                    0);
          }));
  }
}

// Sums the products of each even word and the next, for each row of A. A last word that has no
// partner is followed by a zero.
[[maybe_unused]] void sum_pairs_in_rows(const Product<Word>& product, Word* terms) {
  const Matrix<Word> a = product.a.stored;
  const Range rows = product.rows;
  for (Index row = rows.begin; row < rows.end; ++row) {
    *terms++ = reduce_add(sum_terms<Vec<Word>>(vectors_for<Word>(product.depth), [&](Index i) {
      const Vec<Word> words = load(a.at(row, i * kLanes<Word>));
      return WinogradDot::add(
          words, xsimd::bitwise_cast<Word>(xsimd::bitwise_cast<std::uint64_t>(words) >> 32), 0);
    }));
  }
}

// Says whether the dense tiles of a product use WinogradDot. Its terms take a pass over each
// operand.
bool uses_winograd(Index rows, Index columns, Index words) {
  static const bool kPays = platform::adds_beside_multiplies();
  if (kVectorBytes != 64 || (kCanFuse<16> && !uses_fused_dots())) return false;
  if (dot_policy != DotPolicy::kFastest) return dot_policy == DotPolicy::kWinograd;
  return kCanFuse<16> && kPays && rows >= 14 && columns > 2 * kLanes<Word> && words >= 16;
}

// A step has twice the terms of a float's. Without VNNI, its addition competes with the products
// for some of the same units, and on Arm it is two instructions.
StepCosts step_costs(bool is_winograd) {
  if (std::is_base_of_v<xsimd::neon64, Arch>) return {2, 2};
  if (is_winograd) return {0.75F, 1};
  return uses_fused_dots() ? StepCosts{} : StepCosts{1.25F, 1.15F};
}

}  // namespace

bool uses_fused_dots() {
  static const bool kHasThem = platform::has_fused_dots(kVectorBytes);
  return kCanFuse<8> && kHasThem && dot_policy != DotPolicy::kPlain;
}

IntegerScratch::IntegerScratch(Index rows, Index width, bool trains)
    : row_steps(kBlockRows + kLineItems<float>), row_terms(kBlockRows + kLineItems<float>) {
  if (!trains) {
    a = Buffer<Word>(rows, ceil_div(width, 2));
    return;
  }
  const Index words = ceil_div(std::min(std::max(rows, width), kDeepestRounded), 2);
  const auto padded = [](Index count) { return padded_stride<Word>(count) + kLineItems<Word>; };
  a = Buffer<Word>(std::min(padded(rows) * padded(width), 2 * kBlockWords));
  const bool has_blocks = std::max(rows, width) > block_rows_for(words);
  b = Buffer<Word>(
      std::max(words * kPanelWords, has_blocks ? std::min(words * padded(width), kKeptWords) : 0));
  column_steps = Buffer<float>(width);
  column_terms = Buffer<Word>(width);
  untransposed = Buffer<Word>(padded(words) * (kPanelWords + kLineItems<Word>));
}

float density_of(Matrix<float> batch, Index rows, Index columns) {
  return rows > 0 ? sampled_density(batch, {0, std::min(rows, kSampledRows)}, {0, columns}) : 0;
}

bool rounding_is_precise(Matrix<float> batch, Index rows, Matrix<float> weights, Index inputs) {
  if (always_rounds || rows == 0) return true;
  Vec<float> input_squares(0);
  std::array<Vec<float>, 2> weight_squares{0, 0};
  std::array<Vec<float>, 2> variances{0, 0};
  for (Index first = 0; first < inputs; first += kLanes<float>) {
    const auto sample = [&](Index which) {
      return load(batch.at(std::min(which, rows - 1), first));
    };
    const auto square = [](Vec<float> x) { return x * x; };
    // Over four rows, these are each about four times the mean square and the variance.
    input_squares += square(sample(0)) + square(sample(1)) + square(sample(2)) + square(sample(3));
    std::array<float, kLanes<float>> spreads;
    store(spreads.data(), square(sample(0) - sample(2)) + square(sample(1) - sample(3)));
#pragma GCC unroll 16
    for (Index lane = 0; lane < kLanes<float>; ++lane) {
      if (first + lane == inputs) break;
      const Vec<float> squares = square(load(weights.at(first + lane)));
      weight_squares[lane % 2] += squares;
      variances[lane % 2] = fma(squares, Vec<float>(spreads[lane]), variances[lane % 2]);
    }
  }
  // Each operand's error has the variance 1/12 of a step squared, and a step is 2^-15 of a length.
  const float error = reduce_add(input_squares) *
                      reduce_add(weight_squares[0] + weight_squares[1]) * (0x1p-30F / 6);
  return error <= reduce_add(variances[0] + variances[1]) * 0x1p-16F && std::isfinite(error);
}

bool rows_are_alike(std::span<const float> steps) {
  constexpr float kStepOfZeros = 0x1p-100F;
  constexpr float kLargest = std::numeric_limits<float>::max();
  Vec<float> leasts(kLargest);
  Vec<float> mosts(0);
  for (Index row = 0; row < std::ssize(steps); row += kLanes<float>) {
    const Vec<float> some = first_lanes(load(steps.data() + row), std::ssize(steps) - row);
    leasts = min(leasts, select(some > kStepOfZeros, some, Vec<float>(kLargest)));
    mosts = max(mosts, some);
  }
  return always_rounds || reduce_max(mosts) / 256 <= reduce_min(leasts);
}

bool rounding_pays(const ProductSize& size, float density) {
  using namespace machine;
  if (size.rows == 0 || size.depth == 0 || size.depth > kDeepestRounded) return false;
  if (always_rounds) return true;
  const auto real = RowCycles::real;
  const Index vectors = vectors_for<float>(size.columns);
  const RowCycles floats(size.rows, vectors, size.depth, kLanes<float>, false);
  const Index depth = ceil_div(size.depth, 2);
  const RowCycles words(size.rows, vectors, depth, kLanes<Word>, false,
                        step_costs(uses_winograd(size.rows, size.columns, depth)));
  // A word is zero only if both its items are.
  const float in_words = words.least(density * (2 - density));
  const float rounding_a = kRoundedVector * real(vectors_for<float>(size.depth)) + kRowReduction;
  const float rounding_b = (size.transposes_b ? kRoundedVector - 1 : kRoundedVector) *
                           real(size.depth * vectors) / real(size.rows);
  const float fixed = kPlainVector * real(vectors) + kRoundedProduct / real(size.rows);
  return in_words + rounding_a + rounding_b + fixed < floats.least(density);
}

void multiply_in_16_bits(const Product<float>& product, const Epilogue<float>& epilogue,
                         Scratch<float>& scratch, IntegerScratch& integers, float* row_steps) {
  if (product.rows.empty() || product.columns.empty()) return;
  const Index words = ceil_div(product.depth, 2);
  const Index b_words = words * vectors_for<Word>(product.columns.size()) * kLanes<Word>;
  const Index blocks = ceil_div(product.rows.size(), block_rows_for(words));
  const bool keeps_b = blocks > 1 && b_words <= kKeptWords;
  std::pair<bool, bool> last_kernel;
  for (Index which = 0; which < blocks; ++which) {
    const Range rows = product.rows.part(which, blocks, 48);
    const Product<Word> block{
        {round_block(product.a, product.depth, rows, integers)}, {}, rows, product.columns, words};
    if (row_steps != nullptr)
      std::copy_n(integers.row_steps.data, rows.size(), row_steps + rows.begin);
    const bool may_pair = uses_winograd(rows.size(), product.columns.size(), words);
    const bool skips = skipping_pays(block, epilogue.footprint.ignores_zero, step_costs(may_pair));
    const bool pairs = may_pair && !skips;
    // Each kernel cuts B into panels of its own.
    const bool has_b = keeps_b && which > 0 && last_kernel == std::pair{skips, pairs};
    last_kernel = {skips, pairs};
    const auto panel = [&](Range depths, Range columns) {
      const Index place = keeps_b ? (columns.begin - product.columns.begin) * words : 0;
      const Matrix<Word> rounded{integers.b.data + place,
                                 vectors_for<Word>(columns.size()) * kLanes<Word>};
      if (has_b || depths.begin > 0) return rounded.from(depths.begin, 0);
      round_panel(product.b, product.depth, columns, rounded, integers);
      if (pairs)
        sum_pairs_in_columns(rounded, words, columns.size(),
                             integers.column_terms.data + columns.begin);
      return rounded;
    };
    const Steps steps{integers.row_steps.data, integers.column_steps.data, integers.row_terms.data,
                      integers.column_terms.data};
    const auto run = [&]<class Dot>(Dot) {
      PanelLoop<Word, Dot> loop(block, epilogue, scratch,
                                is_large_result(product.rows, product.columns), steps);
      skips ? loop.run_skipping(panel) : loop.run_dense(kDenseDepth, panel);
    };
    if (!pairs) {
      with_integer_dot<16>(run);
    } else if constexpr (kVectorBytes == 64) {
      sum_pairs_in_rows(block, integers.row_terms.data);
      run(WinogradDot{});
    }
  }
}

}  // namespace fusemlp
