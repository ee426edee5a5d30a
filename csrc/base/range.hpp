// Indices, and ranges of them.
#pragma once

#include <algorithm>
#include <cstddef>

namespace fusemlp {

using Index = std::ptrdiff_t;

constexpr Index ceil_div(Index count, Index size) { return (count + size - 1) / size; }

// The indices from `begin` up to, but not including, `end`.
struct Range {
  Index begin = 0;
  Index end = 0;

  [[nodiscard]] Index size() const { return end - begin; }
  [[nodiscard]] bool empty() const { return end <= begin; }
  bool operator==(const Range&) const = default;

  // Returns at most `most` of the indices, starting at `first`.
  [[nodiscard]] Range block(Index first, Index most) const {
    return {first, std::min(first + most, end)};
  }

  // Returns the piece that lies in this range as `share` does in [0, whole). It is cut at multiples
  // of `grain`.
  [[nodiscard, gnu::always_inline]] Range scaled(Range share, Index whole, Index grain = 1) const {
    if (share.size() == whole) return *this;
    const Index grains = ceil_div(size(), grain);
    const auto cut = [&](Index at) { return std::min(begin + grains * at / whole * grain, end); };
    return {cut(share.begin), cut(share.end)};
  }

  // Returns one of `parts` nearly equal pieces.
  [[nodiscard, gnu::always_inline]] Range part(Index which, Index parts, Index grain = 1) const {
    return scaled({which, which + 1}, parts, grain);
  }
};

}  // namespace fusemlp
