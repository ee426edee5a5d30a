// Packs the vectors into panels, and multiplies each pair of panels with the engine's tiles.
#include "optim/gram.hpp"

#include <deque>

#include "kernels/vector.hpp"
#include "optim/updater.hpp"

namespace fusemlp {
namespace {

// A panel has this many vectors. That is a whole number of tiles both ways on every instruction
// set, and of cache lines.
constexpr Index kPanelWidth = 24;
// Two panels of this depth fill 48 KiB, so one stays in L1 while the others stream past it.
constexpr Index kPanelDepth = 128;

// One thread's copy of some items of the vectors. Each panel has a row for each item.
class Panels {
 public:
  Panels(const Vectors& vectors, Index depth)
      : vectors_(vectors),
        depth_(std::min(depth, kPanelDepth)),
        items_(ceil_div(vectors.count, kPanelWidth) * depth_, kPanelWidth) {}

  [[nodiscard]] Index size() const { return ceil_div(vectors_.count, kPanelWidth); }
  [[nodiscard]] Range range(Index panel) const {
    return Range{0, vectors_.count}.block(panel * kPanelWidth, kPanelWidth);
  }
  Matrix<double> operator[](Index panel) const { return items_.from(panel * depth_, 0); }

  void pack(Range depths, const double* scales) const {
    const Matrix<double> stored = vectors_.matrix.stored;
    for (Index panel = 0; panel < size(); ++panel) {
      const Range own = range(panel);
      const Matrix<double> to = (*this)[panel];
      Matrix<double> from = to;
      if (vectors_.matrix.transposed) {
        transpose(stored.from(own.begin, depths.begin), own.size(), depths.size(), to);
      } else {
        from = stored.from(depths.begin, own.begin);
      }
      for_each_vector<double>({0, depths.size()}, own.size(), [=](Index row, Index column) {
        const double scale = scales != nullptr ? scales[depths.begin + row] : 1;
        store(to.at(row, column), load(from.at(row, column)) * scale);
      });
    }
  }

 private:
  Vectors vectors_;
  Index depth_;
  Buffer<double> items_;
};

struct GramBuffers {
  Panels left;
  Panels right;
  Scratch<double> scratch;
};

}  // namespace

void add_inner_products(const Vectors& left, const Vectors& right, Index depth,
                        const double* scales, Matrix<double> result, const Threads& threads) {
  const bool is_symmetric = left.matrix.stored.data == right.matrix.stored.data;
  const Index terms = left.count * vectors_for<double>(right.count) * depth;
  const Index cycles = terms / machine::kMultiplyAddsPerCycle / (is_symmetric ? 2 : 1);
  const Index team = std::min(threads.for_work(cycles, 4 * machine::kCallCyclesPerThread),
                              ceil_div(left.count, 2 * kPanelWidth));
  std::deque<GramBuffers> buffers;
  for (Index thread = 0; thread < team; ++thread) {
    buffers.push_back({{left, depth},
                       {is_symmetric ? Vectors{} : right, depth},
                       {kPanelWidth, kPanelDepth, true}});
    buffers.back().scratch.skips_zeros = false;
  }
  run_team(team, threads, [&](Worker& worker) {
    GramBuffers& own = buffers[worker.index];
    const Panels& columns = is_symmetric ? own.left : own.right;
    for (Index first = 0; first < depth; first += kPanelDepth) {
      const Range depths = Range{0, depth}.block(first, kPanelDepth);
      own.left.pack(depths, scales);
      own.right.pack(depths, scales);
      for (Index i = 0; i < own.left.size(); ++i) {
        // The threads take panels there and back, so that they share a triangle evenly.
        const Index turn = i % (2 * worker.size);
        if (std::min(turn, 2 * worker.size - 1 - turn) != worker.index) continue;
        for (Index j = is_symmetric ? i : 0; j < columns.size(); ++j) {
          const Updater<double> adder(result.at(i * kPanelWidth, j * kPanelWidth), true);
          const TensorUpdate<double> target = adder.for_tensor({.stride = result.stride});
          multiply<double>({{own.left[i], true},
                            {columns[j]},
                            {0, own.left.range(i).size()},
                            {0, columns.range(j).size()},
                            depths.size()},
                           target.epilogue(), own.scratch);
        }
      }
    }
  });
}

}  // namespace fusemlp
