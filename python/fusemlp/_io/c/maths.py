"""The C functions that formulas call. In their text, $ stands for the model's prefix.

They have no branches and call no library, so that a compiler can vectorise the loops around them.
Each is good to a few units in the last place, and passes a NaN on.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np

from ..description import GELU_CUBIC
from ..spelled_out import erf_series
from .compilers import HAS_SHORT_DOUBLE
from .program import c_type, literal

_LOG_2 = Fraction("0.69314718055994530941723212145817656807550")
_PI = Fraction("3.14159265358979323846264338327950288419717")

_TEXT = """
/* Picks by bits, because compilers turn ?: into a branch. */
static inline real $pick(int first, real a, real b) {
  union { real number; BITS bits; } x, y;
  const BITS mask = (BITS)0 - (BITS)first;
  x.number = a;
  y.number = b;
  x.bits = (x.bits & mask) | (y.bits & ~mask);
  return x.number;
}

static inline int $nonzero(real x) {
  union { real number; BITS bits; } y;
  y.number = x;
  return y.bits != 0;
}

static inline real $abs(real x) { return LIBM(fabs)(x); }

static inline real $floor(real x) { return LIBM(floor)(x); }

/* The root of the items' mean square, which is summed again in a larger unit if it overflowed. */
static inline real $deviation(real variance, const real *items, int count) {
  real sum = 0;
  if (!(variance > NEAR_OVERFLOW)) return LIBM(sqrt)(variance);
  for (int i = 0; i < count; ++i) sum += (items[i] / LARGE_UNIT) * (items[i] / LARGE_UNIT);
  return LIBM(sqrt)(sum / (real)count) * LARGE_UNIT;
}

/* The place of the first of the largest items, or -1 if there is a NaN. */
static inline int $first_largest(const real *items, int count) {
  int best = 0;
  for (int i = 0; i < count; ++i) {
    if (items[i] > items[best]) best = i;
    else if (!(items[i] <= items[best])) return -1;
  }
  return best;
}

static inline real $largest(const real *items, int count) {
  real best = items[0];
  for (int i = 1; i < count; ++i) best = items[i] > best ? items[i] : best;
  return best;
}

/* exp(x) is *power times 1 more than the result. exp(x) must not be far out of range. */
static inline real $split_exp(real x, real *power) {
  union { real number; BITS bits; } two;
  const int biased = (int)($pick(x > -HUGE, x, 0) * LOG2_E + ROUNDED_BIAS);
  const real whole = (real)(biased - BIAS);
  const real r = (x - whole * LOG_2_HIGH) - whole * LOG_2_LOW, s = r * r;
  two.bits = (BITS)biased << FRACTION_BITS;
  *power = two.number;
  return r + s * (EXP_SERIES);
}

static inline real $exp(real x) {
  real power;
  const real rest = $split_exp($pick(x < LEAST, LEAST, $pick(x > MOST, MOST, x)), &power);
  return power * (1 + rest);
}

/* exp(-|x|) */
static inline real $decay(real x) {
  real power;
  const real size = $abs(x), rest = $split_exp($pick(-size < LEAST, LEAST, -size), &power);
  return power * (1 + rest);
}

/* Fast-math may divide by estimating a reciprocal, which is NaN for infinity and is not 1 for 1. */
static inline real $sigmoid(real x) {
  if (!$FAST_MATH) return 1 / (1 + $exp(-x));
  real power;
  const int is_far = -$abs(x) < LEAST;
  const real rest = $split_exp($pick(is_far, 0, -x), &power);
  return $pick(is_far, $pick(x < 0, 0, 1), 1 / (1 + power * (1 + rest)));
}

/* exp(x) - 1, for x up to 40. */
static inline real $expm1(real x) {
  real power;
  const real rest = $split_exp($pick(x < -40, -40, $pick(x > 40, 40, x)), &power);
  return power * rest + (power - 1);
}

static inline real $tanh(real x) {
  const real grown = $expm1(x + x);
  return grown / (grown + 2);
}

/* max(x, 0) + log(1 + e), with e = exp(-|x|), where log(1 + e) = 2 atanh(e / (2 + e)). */
static inline real $softplus(real x) {
  const real small = $decay(x), z = small / (2 + small), r = z * z, s = r * r;
  return $pick(x < 0, 0, x) + 2 * z * (ATANH_SERIES);
}

/* tanh(softplus(x)) */
static inline real $mish_gate(real x) {
  const real e = $exp($pick(x > 22, 22, x)), n = e * (e + 2);
  return n / (n + 2);
}

static inline real $mish_slope(real x) {
  const real gate = $mish_gate(x);
  return gate + $pick(x > 22, 0, x) * (1 - gate * gate) * $sigmoid(x);
}

/* The tanh approximation of GELU is x sigmoid($gelu_logit(x)). */
static inline real $gelu_logit(real x) { return x * (GELU_LINEAR + GELU_CUBIC * x * x); }

/* It stays finite where the sigmoid is flat, so that their product is 0. */
static inline real $gelu_logit_slope(real x) {
  return GELU_LINEAR + 3 * GELU_CUBIC * $pick($abs(x) > 100, 0, x * x);
}

static inline real $erf(real x) {
  const real r = ERF_FACTOR / (2 + $abs(x)) - ERF_OFFSET, s = r * r;
  const real size = 1 - $decay(x * x) * (ERF_SERIES);
  return $pick(x < 0, -size, size);
}

static inline real $erf_slope(real x) { return TWO_OVER_ROOT_PI * $decay(x * x); }

/* sin(x), or cos(x) if `quarter` is 1. It is 0 for a large x, for which $far_wave is not. */
static inline real $wave(real x, int quarter) {
  const int is_near = $abs(x) < FAR_ANGLE;
  const real near_x = $pick(is_near, x, 0), shift = (real)quarter / 2;
  const int32_t turns = (int32_t)(near_x * INVERSE_PI + shift + $pick(near_x < 0, -HALF, HALF));
  const real whole = (real)turns - shift;
  const real z = ((near_x - whole * PI_HIGH) - whole * PI_MIDDLE) - whole * PI_LOW;
  const real r = z * z, s = r * r, sine = z * (SINE_SERIES);
  return $pick(is_near, $pick((int)(turns & 1), -sine, sine), 0);
}

static inline real $far_wave(real x, int quarter) {
  if ($abs(x) < FAR_ANGLE) return 0;
  return quarter ? LIBM(cos)(x) : LIBM(sin)(x);
}
"""
_FUNCTIONS = {re.findall(r"(\$\w+)\(", x)[0]: x for x in _TEXT.strip().split("\n\n")}


def _series(dtype: np.dtype[Any], terms: Iterable[float]) -> str:
    """Returns C for a polynomial in r, with s = r². Pairing the terms halves its latency."""
    first, *rest = map(dtype.type, terms)
    text = literal(first) + (f" + r * {literal(rest[0])}" if rest else "")
    return f"{text}\n      + s * ({_series(dtype, rest[1:])})" if rest[1:] else text


def _parts(number: Fraction, bits: int, count: int) -> list[float]:
    """Splits a number into `count` terms. All but the last have `bits` bits, for exact products."""
    if count == 1:
        return [float(number)]
    step = Fraction(2) ** (math.frexp(number)[1] - bits)
    part = number // step * step
    return [float(part), *_parts(number - part, bits, count - 1)]


def _placeholders(dtype: np.dtype[Any]) -> dict[str, str]:
    """Returns the C text for each placeholder in capitals, for numbers of that dtype."""
    limits, is_float = np.finfo(dtype), dtype == np.float32
    bias, half = int(limits.maxexp) - 1, (int(limits.nmant) + 1) // 2
    erf_factor, erf_offset, erf_terms = erf_series(dtype)
    numbers = {
        "LEAST": -bias * math.log(2),  # where the power of two is 0
        "MOST": (bias + 1) * math.log(2),  # where it is infinite
        "HUGE": 1e30,
        "NEAR_OVERFLOW": 2.0**bias,
        "LARGE_UNIT": 2.0 ** (bias * 5 // 8),  # in which no square overflows, and large ones count
        "LOG2_E": 1 / math.log(2),
        "ROUNDED_BIAS": bias + 0.5,
        **dict(zip(["LOG_2_HIGH", "LOG_2_LOW"], _parts(_LOG_2, half, 2), strict=True)),
        **dict(zip(["PI_HIGH", "PI_MIDDLE", "PI_LOW"], _parts(_PI, half - 1, 3), strict=True)),
        "FAR_ANGLE": 2.0**half,
        "INVERSE_PI": 1 / math.pi,
        "HALF": 0.5,
        "GELU_LINEAR": math.sqrt(8 / math.pi),
        "GELU_CUBIC": math.sqrt(8 / math.pi) * GELU_CUBIC,
        "ERF_FACTOR": erf_factor,
        "ERF_OFFSET": erf_offset,
        "TWO_OVER_ROOT_PI": 2 / math.sqrt(math.pi),
    }
    exp, atanh, sine = (6, 7, 7) if is_float else (12, 16, 11)
    series = {
        "EXP_SERIES": [1 / math.factorial(n + 2) for n in range(exp)],
        "ATANH_SERIES": [1 / (2 * n + 1) for n in range(atanh)],
        "SINE_SERIES": [(-1) ** n / math.factorial(2 * n + 1) for n in range(sine)],
        "ERF_SERIES": erf_terms,
    }
    return {
        "BITS": f"uint{limits.bits}_t",
        "BIAS": str(bias),
        "FRACTION_BITS": str(limits.nmant),
        **{name: literal(dtype.type(x)) for name, x in numbers.items()},
        **{name: _series(dtype, terms) for name, terms in series.items()},
    }


def _specialised(text: str, real: str, dtype: np.dtype[Any]) -> str:
    """The functions for the C type `real`, where that has the format of `dtype`."""
    text = re.sub(r"LIBM\((\w+)\)", r"\1f" if real == "float" else r"\1", text)
    words = _placeholders(dtype) | {"real": real}
    if real == "double":
        words = {word: re.sub(r"(?<=\d)f", "", meaning) for word, meaning in words.items()}
    return re.sub(r"\w+", lambda x: words.get(x[0], x[0]), text)


def functions_for(dtype: np.dtype[Any], code: str) -> str:
    """Returns the functions that the code calls, each after any that it calls itself."""
    called, texts = set(re.findall(r"(\$\w+)\(", code)), []
    for name, text in reversed(_FUNCTIONS.items()):
        if name in called:
            called.update(re.findall(r"(\$\w+)\(", text))
            texts.append(text)
    text, real = "\n\n".join(reversed(texts)), c_type(dtype)
    short, full = _specialised(text, real, np.dtype(np.float32)), _specialised(text, real, dtype)
    return full if short == full else f"#if {HAS_SHORT_DOUBLE}\n{short}\n#else\n{full}\n#endif"
