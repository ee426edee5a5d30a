// The processor's floating-point mode, and its pause instruction.
#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace fusemlp {

// Sets this thread's floating-point mode for its lifetime.
class FloatMode {
 public:
#if defined(__x86_64__)
  // All exceptions masked, rounding to nearest, and subnormals flushed on the way in and out.
  static constexpr std::uint64_t kFlushToZero = 0x9FC0;
  static constexpr std::uint64_t kDefault = 0x1F80;
  static std::uint64_t get() { return _mm_getcsr(); }
  static void set(std::uint64_t mode) { _mm_setcsr(mode); }
  static void relax() { _mm_pause(); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlushToZero = 1U << 24U;
  static constexpr std::uint64_t kDefault = 0;
  static std::uint64_t get() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
  static void relax() { asm volatile("yield"); }
#else
#error "fusemlp runs on x86-64 and 64-bit Arm."
#endif

  // A dead unit's Adam moments turn subnormal within 800 steps, and would then slow every step.
  explicit FloatMode(std::uint64_t mode = kFlushToZero) : saved_(get()) { set(mode); }
  ~FloatMode() { set(saved_); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
  std::uint64_t saved_;
};

}  // namespace fusemlp
