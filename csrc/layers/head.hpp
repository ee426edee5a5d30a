// Runs a cost, or a classifier's link, over rows of linear outputs.
#pragma once

#include "kernels/costs.hpp"
#include "kernels/transpose.hpp"

namespace fusemlp {

struct CostSpec {
  std::string name;
  Index target_width = 0;
  std::vector<double> settings;
};

template <class T>
struct HeadBatch {
  Matrix<T> outputs;
  Matrix<T> targets;
  Matrix<T> results;  // gradients or probabilities
  const T* weights;   // one for each row
  T* costs;           // one for each row, times its weight
  T gradient_scale;
};

// One thread's room for a vector's worth of rows, transposed.
template <class T>
class Head {
 public:
  // `batch_rows` bears on rounding, so prediction passes a constant.
  Head(const CostSpec& spec, Index width, Index batch_rows)
      : settings_(spec.settings.begin(), spec.settings.end()),
        width_(width),
        target_width_(spec.target_width) {
    // Along a row, the last vector is part empty and each row pays for sums across lanes.
    const bool few = width <= 2 * kLanes<T> && width * 2 < batch_rows * 5;
    Costs::find(spec.name, [&]<class Cost>(Cost) {
      if constexpr (!Cost::across_only) {
        if (!few) return choose<Cost, false>();
      }
      choose<Cost, true>();
      room_.resize((2 * width_ + target_width_) * kLanes<T>);
    });
  }

  void cost(const HeadBatch<T>& batch, Range rows) { (this->*cost_)(batch, rows); }

  void link(const HeadBatch<T>& batch, Range rows) { (this->*link_)(batch, rows); }
  [[nodiscard]] bool has_link() const { return link_ != nullptr; }

 private:
  template <class Cost, bool Across>
  void choose() {
    cost_ = &Head::run<Cost, Across, false>;
    if constexpr (requires(Group<T, Across> group) { Cost::link(group); }) {
      link_ = &Head::run<Cost, Across, true>;
    }
  }

  template <class Cost, bool Across, bool Link>
  [[gnu::flatten]] void run(const HeadBatch<T>& batch, Range rows) {
    Group<T, Across> group{nullptr, nullptr, nullptr, width_, target_width_, settings_, Vec<T>(0)};
    constexpr Index kRows = Across ? kLanes<T> : 1;
    for (Index row = rows.begin; row < rows.end; row += kRows) {
      const Index count = std::min(kRows, rows.end - row);
      Matrix<T> outputs = batch.outputs.from(row, 0);
      Matrix<T> targets = batch.targets.from(Link ? 0 : row, 0);
      Matrix<T> results = batch.results.from(row, 0);
      if constexpr (Across) {
        const Matrix<T> room{room_.data(), kLanes<T>};
        transpose(std::exchange(outputs, room), count, width_, room);
        results = room.from(width_, 0);
        const Matrix<T> rest = room.from(2 * width_, 0);
        if constexpr (!Link) transpose(std::exchange(targets, rest), count, target_width_, rest);
      }
      group.outputs = outputs.data;
      group.targets = targets.data;
      group.results = results.data;
      if constexpr (Link) {
        Cost::link(group);
      } else {
        const Vec<T> weight = Across ? load(batch.weights + row) : Vec<T>(batch.weights[row]);
        group.weight = weight * batch.gradient_scale;
        std::array<T, kLanes<T>> costs;
        store(costs.data(), select(weight == 0, Vec<T>(0), weight * Cost::apply(group)));
        std::copy_n(costs.begin(), count, batch.costs + row);
      }
      if constexpr (Across) transpose(results, width_, count, batch.results.from(row, 0));
    }
  }

  using Run = void (Head::*)(const HeadBatch<T>&, Range);
  Run cost_ = nullptr;
  Run link_ = nullptr;
  std::vector<T> settings_;
  Index width_;
  Index target_width_;
  Aligned<T> room_;
};

}  // namespace fusemlp
