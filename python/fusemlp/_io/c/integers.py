"""The C functions of quantized layers, and the order in which they read the weights.

A table of weights is a matrix of 32-bit words, with a column for each unit. A word holds that
unit's weights of four adjacent inputs, or of two at 16 bits. Words are written as numbers, so they
suit either byte order, and a processor may take as many adjacent units at once as it has lanes.
"""

from __future__ import annotations

import re

import numpy as np

from ..._data import Array

# The widest vector has 16 words, so its last load may reach 15 past the end of the matrix.
_SPARE_WORDS = 15

_ROUNDING = """\
/* All layers share one copy of each function. That saves flash, and leaves it every register. */
#ifdef __GNUC__
#define $FUNCTION static __attribute__((noinline))
#else
#define $FUNCTION static
#endif

/* Returns the step that cuts a row into `levels`, or NaN if an item is not finite. The levels reach
   from its least to its greatest item if `spans_both_signs`, and otherwise from zero to either.
   Floats of one sign are in the order of their bits, which are quicker to compare. */
$FUNCTION float $step_of(const float *items, int count, float levels, int spans_both_signs) {
  union { float number; uint32_t bits; int32_t with_sign; } item, above, below;
  uint32_t least = 0x80000000u;
  int32_t most = 0;
  for (const float *end = items + count; items != end; ++items) {
    item.number = *items;
    least = item.bits > least ? item.bits : least;
    most = item.with_sign > most ? item.with_sign : most;
  }
  item.bits = 0x7fc00000u;
  if (least >= 0xff800000u || most >= 0x7f800000) return item.number;
  above.with_sign = most;
  below.bits = least & 0x7fffffffu;
  const float share = 1 / levels, up = above.number * share, down = below.number * share;
  const float step = spans_both_signs ? up + down : up > down ? up : down;
  return step > FLT_MIN ? step : FLT_MIN;
}

/* Rounds a row to whole steps, and pads it with zeros to a multiple of four items.
   Adding 1.5 * 2^23 leaves the nearest integer in the lowest bits, so no float is cast. */
$FUNCTION void $round_row(const float *items, int count, float step, int16_t *rounded) {
  const float inverse = 1 / step;
  for (const float *end = items + count; items != end; ++items) {
    union { float number; uint32_t bits; } item;
    item.number = *items * inverse + 12582912.0f;
    *rounded++ = (int16_t)item.bits;
  }
  for (; count % 4 != 0; ++count) *rounded++ = 0;
}"""

_INSTRUCTIONS = """\
/* Each processor defines these operations on $words, which holds a word for each of $UNITS units.
   $EVEN_BYTES and $ODD_BYTES widen two bytes of each word to its two halves.
   $DOT adds to each sum the products of a word's two halves and a $PAIR of inputs.
   $STORE writes the sums as floats, times a step. */
#if defined(__GNUC__) && defined(__SSE2__)
#if defined(__AVX512BW__)
typedef __m512i $words;
#define $X86(name) _mm512_##name
/* In C++, GCC 12 warns of its own header unless this has a mask. */
#define $FLOATS(sums) _mm512_maskz_cvtepi32_ps(0xffff, sums)
#elif defined(__AVX2__)
typedef __m256i $words;
#define $X86(name) _mm256_##name
#define $FLOATS _mm256_cvtepi32_ps
#else
typedef __m128i $words;
#define $X86(name) _mm_##name
#define $FLOATS _mm_cvtepi32_ps
#endif
#define $PAIR(inputs) $X86(set1_epi32)(*(const $two_inputs *)(const void *)(inputs))
#define $EVEN_BYTES(words) $ODD_BYTES($X86(slli_epi16)(words, 8))
#define $ODD_BYTES(words) $X86(srai_epi16)(words, 8)
#define $DOT(sums, words, pair) $X86(add_epi32)(sums, $X86(madd_epi16)(words, pair))
#define $STORE(to, sums, step) $X86(storeu_ps)(to, $FLOATS(sums) * (step))
typedef $words $pair;
#elif defined(__GNUC__) && defined(__ARM_NEON) && !defined(__ARM_BIG_ENDIAN)
typedef int32x4_t $words;
typedef const int16_t *$pair;
#define $PAIR(inputs) (inputs)
#define $EVEN_BYTES(words) $ODD_BYTES(vshlq_n_s32(words, 8))
#define $ODD_BYTES(words) vreinterpretq_s32_s16(vshrq_n_s16(vreinterpretq_s16_s32(words), 8))
#define $DOT(sums, words, pair) \\
  vmlal_n_s16(vmlal_n_s16(sums, vmovn_s32(words), pair[0]), vshrn_n_s32(words, 16), pair[1])
#define $STORE(to, sums, step) vst1q_f32(to, vmulq_n_f32(vcvtq_f32_s32(sums), step))
#else
typedef uint32_t $words;
#define $STORE(to, sums, step) (*(to) = (float)(int32_t)(sums) * (step))
#if defined(__GNUC__) && defined(__ARM_FEATURE_SIMD32) && !defined(__ARM_BIG_ENDIAN)
typedef int32_t $pair;
#define $PAIR(inputs) (*(const $two_inputs *)(const void *)(inputs))
#define $ARM(text, ...) \\
  __extension__({ uint32_t out; __asm__(text : "=r"(out) : __VA_ARGS__); out; })
#define $EVEN_BYTES(word) $ARM("sxtb16 %0, %1", "r"(word))
#define $ODD_BYTES(word) $ARM("sxtb16 %0, %1, ror #8", "r"(word))
#define $DOT(sum, word, pair) $ARM("smlad %0, %1, %2, %3", "r"(word), "r"(pair), "r"(sum))
#else
typedef const int16_t *$pair;
#define $PAIR(inputs) (inputs)
/* Sums are unsigned, because those of a row that is not finite may wrap around. */
#define $TERM(type, bits, input) (uint32_t)((int32_t)(type)(bits) * (input))
#define $DOT(sum, word, pair) \\
  (sum + $TERM(int16_t, word, pair[0]) + $TERM(int16_t, word >> 16, pair[1]))
#define $ADD_BYTES(sum, word, first, second) \\
  sum += $TERM(int8_t, word, first[0]) + $TERM(int8_t, word >> 16, first[1]) + \\
         $TERM(int8_t, word >> 8, second[0]) + $TERM(int8_t, word >> 24, second[1])
#endif
#endif
#ifndef $ADD_BYTES
#define $ADD_BYTES(sums, words, first, second) \\
  { const $words even = $EVEN_BYTES(words), odd = $ODD_BYTES(words); \\
    sums = $DOT(sums, even, first); \\
    sums = $DOT(sums, odd, second); }
#endif
#define $UNITS ((int)sizeof($words) / 4)

/* A $table is a matrix of words, and a $cursor is a place in it. */
#ifdef __AVR__
typedef uint32_t (*$table)(int32_t);
typedef int32_t $cursor;
#define $TABLE(name) name##_at
#define $START(table) 0
#define $WORDS_AT(table, at) table(at)
#else
typedef const uint32_t *$table, *$cursor;
#define $TABLE(name) name
#define $START(table) table
#ifdef __GNUC__
typedef int32_t $two_inputs __attribute__((may_alias));
typedef $words $unaligned_words __attribute__((aligned(4), may_alias));
#define $WORDS_AT(table, at) (*(const $unaligned_words *)(at))
#else
#define $WORDS_AT(table, at) (*(at))
#endif
#endif"""

# Four sums share each load of inputs. With more, Cortex-M4's 14 registers would not be enough.
# Its loop is assembly, because compilers that optimise for size move the sums to the stack.
_PRODUCT = """\
/* Multiplies a row of rounded inputs by a matrix of {bits}-bit weights. The sums are exact. */
#define $ADD_{bits}(sums, offset) \\
  {{ const $words words = $WORDS_AT(weights, at + offset * $UNITS); {add}; }}
$FUNCTION void $product_{bits}(const int16_t *inputs, int count, float step, $table weights,
    int units, float *results) {{
  const int16_t *const end = inputs + count;
  const int in_fours = units - units % (4 * $UNITS);
  const $words zero = {{0}};
  for (int unit = 0; unit < in_fours; unit += 4 * $UNITS) {{
    $words a = zero, b = zero, c = zero, d = zero;
    $cursor at = $START(weights) + unit;
    const int16_t *next = inputs;
#if defined($ARM) && defined(__thumb2__)
    uint32_t x0, x1, w0, w1, t;
    __asm__(
{assembly}
        : [a] "+r"(a), [b] "+r"(b), [c] "+r"(c), [d] "+r"(d), [at] "+r"(at), [next] "+r"(next),
          [x0] "=&r"(x0), [x1] "=&r"(x1), [w0] "=&r"(w0), [w1] "=&r"(w1), [t] "=&r"(t)
        : [units] "r"(units), [end] "m"(end)
        : "cc", "memory");
#else
    for (;; at += units) {{
      const $pair {pairs};
      $ADD_{bits}(a, 0) $ADD_{bits}(b, 1) $ADD_{bits}(c, 2) $ADD_{bits}(d, 3)
      if ((next += {in_word}) == end) break;
    }}
#endif
    $STORE(results + unit, a, step);
    $STORE(results + unit + $UNITS, b, step);
    $STORE(results + unit + 2 * $UNITS, c, step);
    $STORE(results + unit + 3 * $UNITS, d, step);
  }}
  for (int unit = in_fours; unit < units; unit += $UNITS) {{
    $words a = zero;
    const int16_t *next = inputs;
    for ($cursor at = $START(weights) + unit;; at += units) {{
      const $pair {pairs};
      $ADD_{bits}(a, 0)
      if ((next += {in_word}) == end) break;
    }}
    float last[$UNITS];
    $STORE(last, a, step);
    for (int j = 0; j < $UNITS && j < units - unit; ++j) results[unit + j] = last[j];
  }}
}}"""


def _assembly(load: str, input_bytes: int, add: str) -> str:
    """Returns Thumb-2 for the loop over inputs, as C strings. `add` adds a word to a sum."""
    a, b, c, d = (add.format(sum=x, word=f"w{place % 2}") for place, x in enumerate("abcd"))
    one_row = f"""{load}, [%next], #{input_bytes}
        ldrd %w0, %w1, [%at]; {a}; {b}
        ldrd %w0, %w1, [%at, #8]; {c}; {d}
        add %at, %at, %units, lsl #2"""
    # Each turn takes two rows of words, so an odd number of them starts in the middle.
    text = f"""ldr %t, %end; sub %t, %t, %next; tst %t, #{input_bytes}; bne 2f
        1: {one_row}
        2: {one_row}
        ldr %t, %end; cmp %next, %t; bne 1b"""
    lines = re.split(r"[;\n] *", re.sub(r"%(\w+)", r"%[\1]", text))
    return "\n".join(f'        "{line}\\n"' for line in lines)


_PRODUCTS = {
    "8": _PRODUCT.format(
        bits=8,
        in_word=4,
        pairs="first = $PAIR(next), second = $PAIR(next + 2)",
        add="$ADD_BYTES(sums, words, first, second)",
        assembly=_assembly(
            "ldrd %x0, %x1",
            8,
            "sxtb16 %t, %{word}; smlad %{sum}, %t, %x0, %{sum};"
            "sxtb16 %t, %{word}, ror #8; smlad %{sum}, %t, %x1, %{sum}",
        ),
    ),
    "16": _PRODUCT.format(
        bits=16,
        in_word=2,
        pairs="pair = $PAIR(next)",
        add="sums = $DOT(sums, words, pair)",
        assembly=_assembly("ldr %x0", 4, "smlad %{sum}, %{word}, %x0, %{sum}"),
    ),
}

_INCLUDES = """\
#if defined(__GNUC__) && defined(__AVX2__)
#include <immintrin.h>
#elif defined(__GNUC__) && defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__GNUC__) && defined(__ARM_NEON)
#include <arm_neon.h>
#endif"""


def packed(integers: Array) -> tuple[Array, int, int]:
    """Returns a matrix of inputs by units as words, its bits a weight, and its padded inputs."""
    fits_bytes = integers.min() >= -128 and integers.max() <= 127
    # Even bytes are widened together, and so are odd ones, so each of those is a pair of inputs.
    bits, order = (8, [0, 2, 1, 3]) if fits_bytes else (16, [0, 1])
    padded = np.pad(integers, [(0, -len(integers) % len(order)), (0, 0)])
    in_words = padded.reshape(-1, len(order), padded.shape[1])[:, order].transpose(0, 2, 1)
    words = np.ascontiguousarray(in_words, f"<i{bits // 8}").view("<u4").ravel()
    return np.pad(words, (0, _SPARE_WORDS)), bits, len(padded)


def includes_for(code: str) -> str:
    """Returns the lines that include the vector instructions, if the code has integer products."""
    return _INCLUDES if "$product_" in code else ""


def products_for(code: str) -> str:
    """Returns the functions of this module that the code calls."""
    called = [_PRODUCTS[x] for x in sorted(set(re.findall(r"\$product_(\d+)", code)))]
    return "\n\n".join([_ROUNDING, _INSTRUCTIONS, *called]) if called else ""
