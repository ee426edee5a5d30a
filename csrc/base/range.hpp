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

  // Returns at most `most` of the indices, starting at `first`.
  [[nodiscard]] Range block(Index first, Index most) const {
    return {first, std::min(first + most, end)};
  }

  // Returns one of `parts` nearly equal pieces, which are cut at multiples of `grain`.
  [[nodiscard, gnu::always_inline]] Range part(Index which, Index parts, Index grain = 1) const {
    if (parts == 1) return *this;
    const Index grains = ceil_div(size(), grain);
    const auto cut = [&](Index at) { return std::min(begin + grains * at / parts * grain, end); };
    return {cut(which), cut(which + 1)};
  }
};

}  // namespace fusemlp
