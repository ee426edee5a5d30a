// The multiply-add of integer products, for each instruction set.
//
// Each 32-bit lane holds a word of two 16-bit or four 8-bit integers. A step multiplies the
// integers of two words in pairs, and adds all the products to the lane of a sum. Every version is
// exact, so all give the same sums.
#pragma once

#include "kernels/integer_product.hpp"
#include "kernels/vector.hpp"

namespace fusemlp {

#if defined(FUSEMLP_EMULATED_BITS)
#elif defined(__AVX512F__)
#define FUSEMLP_VNNI
#elif defined(__AVX2__)
// Without this prefix, the assembler would take the instruction for AVX-512's.
#define FUSEMLP_VNNI "%{vex%} "
#elif defined(__aarch64__)
#define FUSEMLP_NEON
#else
#define FUSEMLP_SSE2
#endif

// x86 multiplies unsigned bytes of A by signed bytes of B, and Arm signed by signed. So Arm stores
// A's bytes, and their zero point, less 128.
#ifdef FUSEMLP_NEON
constexpr Word kByteOffset = -128;
#else
constexpr Word kByteOffset = 0;
#endif

// These are rounded correctly. On Arm, xsimd's own only refine an estimate.
#ifdef FUSEMLP_NEON
inline Vec<float> exact_quotient(float x, Vec<float> y) { return vdivq_f32(Vec<float>(x), y); }
inline Vec<float> exact_root(Vec<float> x) { return vsqrtq_f32(x); }
#else
inline Vec<float> exact_quotient(float x, Vec<float> y) { return x / y; }
inline Vec<float> exact_root(Vec<float> x) { return sqrt(x); }
#endif

// Returns the signed integer at one position of each word.
template <int Bits>
[[gnu::always_inline]] inline Vec<Word> integers_at(Vec<Word> words, int position) {
  using Unsigned = std::make_unsigned_t<Word>;
  const auto raised = xsimd::bitwise_cast<Unsigned>(words) << (32 - Bits * (position + 1));
  return xsimd::bitwise_cast<Word>(raised) >> (32 - Bits);
}

// Stores the low bits of each lane, side by side. Compilers do not find these instructions.
template <class Integer>
[[gnu::always_inline]] inline void store_low_bits(Vec<Word> lanes, void* to) {
  [[maybe_unused]] constexpr bool kIsByte = sizeof(Integer) == 1;
  const auto narrow = [&] {
#if defined(FUSEMLP_VNNI) && defined(__AVX512F__)
    if constexpr (kIsByte) {
      return _mm512_cvtepi32_epi8(lanes);
    } else {
      return _mm512_cvtepi32_epi16(lanes);
    }
#elif defined(FUSEMLP_VNNI)
    const __m256i bytes = _mm256_set1_epi64x(kIsByte ? 0x0C08'0400 : 0x0D0C'0908'0504'0100);
    const __m256i halves = _mm256_setr_epi32(0, kIsByte ? 4 : 1, 4, 5, 0, 0, 0, 0);
    return _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(lanes, bytes), halves);
#elif defined(FUSEMLP_SSE2)
    const __m128i shorts =
        _mm_packs_epi32(kIsByte ? lanes & 0xFF : integers_at<16>(lanes, 0), lanes);
    return kIsByte ? _mm_packus_epi16(shorts, shorts) : shorts;
#elif defined(FUSEMLP_NEON)
    const int16x4_t shorts = vmovn_s32(lanes);
    return kIsByte ? vreinterpret_s16_s8(vmovn_s16(vcombine_s16(shorts, shorts))) : shorts;
#else
    std::array<Integer, kLanes<Word>> items{};
    for (Index lane = 0; lane < kLanes<Word>; ++lane)
      items[lane] = static_cast<Integer>(lanes.get(lane));
    return items;
#endif
  }();
  std::memcpy(to, &narrow, kLanes<Word> * sizeof(Integer));
}

// Adds the dot product of each pair of words to a sum. With `Fused`, it uses the one instruction
// that VNNI or Arm's DotProd extension has for that, which the caller must know to exist. These are
// written in assembly, so one engine serves processors with and without them, and because GCC 12
// copies every sum at each step if they are intrinsics.
//
// Without VNNI, x86 adds each two 8-bit products in 16 bits. So of two neighbours in B that have
// the same sign, the magnitudes may add up to at most 128.
template <int Bits, bool Fused>
struct IntegerDot {
  static constexpr std::array kRows = kTileRows;
  static constexpr int kVectors = kTileVectors;
  static constexpr bool kHasExcess = Bits == 8;

  // At 8 bits, each row's zero point has been added to all its integers.
  [[gnu::always_inline]] static Vec<Word> minus_excess(Word zero_point, Vec<Word> column_sums,
                                                       int /*vector*/) {
    return column_sums * -zero_point;
  }

  [[gnu::always_inline]] static Vec<Word> add(Vec<Word> left, Vec<Word> right, Vec<Word> sums) {
    auto sum = sums.data;
#if defined(FUSEMLP_VNNI)
    decltype(sum) part;
    if constexpr (Fused && Bits == 16) {
      asm(FUSEMLP_VNNI "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(left.data), "v"(right.data));
    } else if constexpr (Fused) {
      asm(FUSEMLP_VNNI "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(left.data), "v"(right.data));
    } else if constexpr (Bits == 16) {
      // As an intrinsic, the product can take its operand straight from memory.
#ifdef __AVX512F__
      part = _mm512_madd_epi16(left, right);
#else
      part = _mm256_madd_epi16(left, right);
#endif
      asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(part));
    } else {
      // The ones stay in memory, since a tile leaves AVX2 no register for them.
      alignas(kCacheLine) static constexpr std::array<Word, kLanes<Word>> kOnes = [] {
        std::array<Word, kLanes<Word>> ones{};
        ones.fill(0x0001'0001);
        return ones;
      }();
      asm("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
          : "+v"(sum), "=&v"(part)
          : "v"(left.data), "v"(right.data), "m"(kOnes));
    }
    return sum;
#elif defined(FUSEMLP_SSE2)
    if constexpr (Bits == 16) return _mm_add_epi32(sum, _mm_madd_epi16(left, right));
    const auto even =
        _mm_madd_epi16(left & 0x00FF'00FF, _mm_srai_epi16(_mm_slli_epi16(right, 8), 8));
    const auto odd = _mm_madd_epi16(_mm_srli_epi16(left, 8), _mm_srai_epi16(right, 8));
    return _mm_add_epi32(sum, _mm_add_epi32(even, odd));
#elif defined(FUSEMLP_NEON)
    if constexpr (Bits == 16) {
      sum = vmlal_s16(sum, vmovn_s32(left), vmovn_s32(right));
      return vmlal_s16(sum, vshrn_n_s32(left, 16), vshrn_n_s32(right, 16));
    } else if constexpr (Fused) {
      // The assembler accepts this for processors that lack it only within these directives.
      asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b"
          : "+w"(sum)
          : "w"(left.data), "w"(right.data));
      return sum;
    } else {
      const int16x8_t a = vreinterpretq_s16_s32(left);
      const int16x8_t b = vreinterpretq_s16_s32(right);
      const int16x8_t even = vmull_s8(vmovn_s16(a), vmovn_s16(b));
      return vpadalq_s16(sum, vmlal_s8(even, vshrn_n_s16(a, 8), vshrn_n_s16(b, 8)));
    }
#else
    for (int position = 0; position < 32 / Bits; ++position) {
      const Vec<Word> a = integers_at<Bits>(left, position) & (Bits == 8 ? 0xFF : -1);
      sum = (Vec<Word>(sum) + a * integers_at<Bits>(right, position)).data;
    }
    return sum;
#endif
  }
};

// Says whether IntegerDot has a fused version for so many bits on this instruction set.
template <int Bits>
#if defined(FUSEMLP_VNNI)
constexpr bool kCanFuse = true;
#elif defined(FUSEMLP_NEON)
constexpr bool kCanFuse = Bits == 8;
#else
constexpr bool kCanFuse = false;
#endif

// Winograd's inner product (1968) trades half the multiplications for additions:
//
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
//
// The last two terms are summed once for each row and each column. On integers that is exact. It
// pays where two more vector units can add while the two that multiply are busy, as with AMD's
// AVX-512. All four have work if a tile takes one vector in the plain way, and two in this.
struct WinogradDot : IntegerDot<16, kCanFuse<16>> {
  // 7 x 3 sums, 6 vectors of B, 2 of A and 2 sums of those fill 31 of 32 registers.
  static constexpr std::array kRows{8, 8, 7};
  static constexpr int kVectors = 3;
  static constexpr bool kHasExcess = true;

  [[gnu::always_inline]] static Vec<Word> minus_excess(Word row_term, Vec<Word> column_terms,
                                                       int vector) {
    return vector == 0 ? Vec<Word>(0) : -row_term - column_terms;
  }

  using Two = std::array<Vec<Word>, 2>;
  [[gnu::always_inline]] static Vec<Word> add_two(const Two& a, const Two& b, Vec<Word> sums,
                                                  int vector) {
    if (vector == 0) return add(a[1], b[1], add(a[0], b[0], sums));
#ifdef FUSEMLP_VNNI
    // As separate statements, GCC would put all of a tile's additions first, and run out of
    // registers.
    Two parts;
    asm("vpaddw %3, %6, %1; vpaddw %4, %5, %2; " FUSEMLP_VNNI "vpdpwssd %1, %2, %0"
        : "+v"(sums.data), "=&v"(parts[0].data), "=&v"(parts[1].data)
        : "v"(a[0].data), "v"(a[1].data), "v"(b[0].data), "v"(b[1].data));
    return sums;
#else
    const auto plus = [](Vec<Word> x, Vec<Word> y) {
      return ((x + y) & 0xFFFF) | ((x & -0x10000) + (y & -0x10000));
    };
    return add(plus(a[0], b[1]), plus(a[1], b[0]), sums);
#endif
  }
};

// Calls body(IntegerDot) with the fastest version that the processor has.
template <int Bits, class Body>
void with_integer_dot(const Body& body) {
  if (uses_fused_dots()) return body(IntegerDot<Bits, kCanFuse<Bits>>{});
  body(IntegerDot<Bits, false>{});
}

}  // namespace fusemlp
