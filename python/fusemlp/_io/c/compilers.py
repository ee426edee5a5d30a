"""Preprocessor lines that keep the code right under any flags, or refuse a processor."""

from __future__ import annotations

INCLUDES = """\
#include <float.h>
#include <math.h>
#include <stdint.h>
#ifdef __AVR__
#include <avr/pgmspace.h>
#endif"""

# Fast-math would reorder the steps that reduce the arguments of exp and sin.
# Clang has no macro that tells whether it may reorder, and ignores float_control on some targets.
# GCC stops inlining after its pragma, unless that asks for it again.
STRICT_MATH = """\
/* The arithmetic stays as it is written, even under -ffast-math. */
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || \\
    defined(_M_FP_FAST) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#define $FAST_MATH 1
#else
#define $FAST_MATH 0
#endif
#if defined(__clang__) && __clang_major__ >= 13
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wignored-pragmas"
#pragma float_control(push)
#if $FAST_MATH
#pragma float_control(precise, on)
#endif
#pragma clang fp reassociate(off)
#elif $FAST_MATH && defined(__GNUC__) && !defined(__clang__)
#pragma GCC push_options
#pragma GCC optimize("no-fast-math", "no-math-errno", "no-trapping-math", "inline")
#elif $FAST_MATH && defined(_MSC_VER) && !defined(__clang__)
#pragma float_control(precise, on, push)
#endif"""

# Restores the flags for any code that follows in the same unit.
END_OF_STRICT_MATH = """\
#if defined(__clang__) && __clang_major__ >= 13
#pragma float_control(pop)
#pragma clang diagnostic pop
#elif $FAST_MATH && defined(__GNUC__) && !defined(__clang__)
#pragma GCC pop_options
#elif $FAST_MATH && defined(_MSC_VER) && !defined(__clang__)
#pragma float_control(pop)
#endif"""

HAS_SHORT_DOUBLE = "DBL_MANT_DIG < 53"


def _refusal(condition: str, message: str) -> str:
    return f'#if {condition}\n#error "{message}"\n#endif'


def short_double_refusal(cause: str) -> str:
    return _refusal(HAS_SHORT_DOUBLE, f"A double has only 32 bits here. {cause}")


def avr_refusals(flash_bytes: int, stack_bytes: int) -> str:
    """Returns #error checks of flash and RAM. Too large a stack would otherwise still link."""
    flash = f"The model's tables take {flash_bytes:,} bytes, which is more flash than this AVR has."
    stack = f"The model needs {stack_bytes:,} bytes of stack, which is more RAM than this AVR has."
    checks = [
        _refusal(f"FLASHEND < {flash_bytes}", flash),
        _refusal(f"RAMEND - RAMSTART < {stack_bytes}", stack),
    ]
    return "\n".join(["#ifdef __AVR__", *checks, "#endif"])
