// Counter-based random numbers: a draw depends on its coordinates alone, never on a thread.
#pragma once

#include <cstdint>
#include <span>

#include "base/machine.hpp"

namespace fusemlp {

// Number `counter` of the SplitMix64 sequence that starts at `seed` (Steele, Lea and Flood, 2014).
constexpr std::uint64_t draw(std::uint64_t seed, std::uint64_t counter) {
  std::uint64_t bits = seed + (counter + 1) * 0x9E3779B97F4A7C15U;
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31U);
}

// Makes a uniform permutation of 0, 1, ..., by the inside-out Fisher-Yates shuffle. It extends the
// permutation in the `first` items, so a long one can be made in pieces.
inline void permute(std::span<std::int64_t> order, std::size_t first, std::uint64_t seed) {
  const auto partner = [=](std::size_t i) {
    return static_cast<std::size_t>(__uint128_t{draw(seed, i)} * (i + 1) >> 64U);
  };
  constexpr std::size_t kCached = machine::kBeyondL2 / sizeof(std::int64_t);
  constexpr std::size_t kAhead = machine::kReadAhead / machine::kCacheLine;
  for (std::size_t i = first; i < order.size(); ++i) {
    if (i > kCached && i + kAhead < order.size())
      __builtin_prefetch(&order[partner(i + kAhead)], 1);
    const std::size_t other = partner(i);
    order[i] = order[other];
    order[other] = static_cast<std::int64_t>(i);
  }
}

// The factors by which dropout multiplies one row: 0 or `kept`.
template <class T>
struct DropoutRow {
  std::uint64_t key = 0;
  std::uint32_t threshold = 0;  // the rate, in units of 2^-32
  T kept = 1;

  // This is MurmurHash3's 32-bit finaliser, which vectorises. Half of the key is added before each
  // round.
  [[nodiscard]] T factor(std::uint32_t column) const {
    std::uint32_t bits = column + static_cast<std::uint32_t>(key);
    bits = (bits ^ (bits >> 16U)) * 0x85EBCA6BU + static_cast<std::uint32_t>(key >> 32U);
    bits = (bits ^ (bits >> 13U)) * 0xC2B2AE35U;
    return bits >= threshold ? kept : T{0};
  }
};

}  // namespace fusemlp
