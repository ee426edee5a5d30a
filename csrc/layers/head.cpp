// Compiles each cost along a row and across rows, and chooses between the two.
#include "layers/head.hpp"

#include <stdexcept>

#include "kernels/costs.hpp"
#include "kernels/product.hpp"

namespace fusemlp {

template <class T>
Head<T>::Head(const CostSpec& spec, Index width, Index batch_rows, bool is_part)
    : settings_(spec.settings.begin(), spec.settings.end()),
      by_target_(spec.is_external() ? 0 : kTargetRows, spec.target_width),
      width_(width),
      target_width_(spec.target_width),
      weight_(static_cast<T>(spec.weight)),
      emphasis_(static_cast<T>(spec.emphasis)) {
  if (spec.is_external()) return;
  for (Index row = 0; row < kTargetRows; ++row) {
    const double usual = row == kLength && !spec.settings.empty() ? spec.settings[0] : 1;
    for (Index j = 0; j < target_width_; ++j) {
      *by_target_.at(row, j) = static_cast<T>(
          spec.by_target.empty() ? usual : spec.by_target.at(row * target_width_ + j));
    }
  }
  // With few outputs it is faster to work across rows. Along a row, the last vector is partly empty
  // and each row pays for sums across lanes.
  const bool few = width <= std::max<Index>(2 * kLanes<T>, 32) && width * 2 < batch_rows * 5;
  bool across = true;
  if (spec.heads.empty()) {
    Costs::find(spec.name, [&]<class Cost>(Cost) {
      across = few || is_part || Cost::across_only;
      if constexpr (!Cost::across_only) choose<Cost, false>();
      if (across) choose<Cost, true>();
    });
  } else {
    Index outputs = 0;
    Index targets = 0;
    for (const CostSpec& head : spec.heads) {
      heads_.emplace_back(head, head.outputs, batch_rows, true);
      outputs += head.outputs;
      targets += head.target_width + 1;
    }
    if (outputs != width_ || targets != target_width_) {
      throw std::invalid_argument("The heads do not fit the outputs and the targets.");
    }
    cost_ = sum_of_heads;
  }
  if (across && !is_part) transposed_ = Buffer<T>((2 * width_ + target_width_) * kLanes<T>);
}

// Across rows, a head's columns are whole vectors, so one transposition serves all the heads.
template <class T>
void Head<T>::sum_of_heads(const Head& whole, const HeadBatch<T>& batch) {
  std::array<T, kLanes<T>> weights;
  std::array<T, kLanes<T>> costs;
  HeadBatch<T> own = batch;
  own.weights = weights.data();
  own.costs = costs.data();
  Index factors = whole.target_width_ - std::ssize(whole.heads_);
  Vec<T> total(0);
  for (const Head& head : whole.heads_) {
    store(weights.data(), load(batch.weights) * load(batch.targets.at(factors++)) * head.weight_);
    own.gradient_scale = batch.gradient_scale * head.emphasis_;
    head.cost_(head, own);
    total += load(costs.data());
    own.outputs = own.outputs.from(head.width_, 0);
    own.results = own.results.from(head.width_, 0);
    own.targets = own.targets.from(head.target_width_, 0);
  }
  store(batch.costs, total);
}

template <class T>
template <class Cost, bool Across>
void Head<T>::choose() {
  cost_ = kernel<Cost, Across, false>;
  if constexpr (requires(Outputs<T, Across> outputs) { Cost::link(outputs); }) {
    link_ = kernel<Cost, Across, true>;
  }
}

template <class T>
template <class Cost, bool Across, bool Link>
[[gnu::flatten]] void Head<T>::kernel(const Head& head, const HeadBatch<T>& batch) {
  Outputs<T, Across> outputs{batch.outputs.data, batch.targets.data, batch.results.data,
                             head.width_,        head.target_width_, head.settings_,
                             head.by_target_,    Vec<T>(0)};
  if constexpr (Link) {
    Cost::link(outputs);
  } else {
    const Vec<T> weight = Across ? load(batch.weights) : Vec<T>(*batch.weights);
    outputs.weight = weight * batch.gradient_scale;
    store(batch.costs, select(weight == 0, Vec<T>(0), weight * Cost::apply(outputs)));
  }
}

template <class T>
void Head<T>::run(Kernel kernel, const HeadBatch<T>& batch, Range rows) const {
  const bool across = transposed_.data != nullptr;
  const bool is_cost = kernel == cost_;
  const Index step = across ? kLanes<T> : 1;
  // The weights and costs are copied, since a whole vector could reach into another thread's rows.
  std::array<T, kLanes<T>> weights{};
  std::array<T, kLanes<T>> costs{};
  for (Index row = rows.begin; row < rows.end; row += step) {
    const Index count = std::min(step, rows.end - row);
    HeadBatch<T> piece{batch.outputs.from(row, 0),
                       batch.targets.from(is_cost ? row : 0, 0),
                       batch.results.from(row, 0),
                       weights.data(),
                       costs.data(),
                       batch.gradient_scale};
    for (Index i = 0; is_cost && i < count; ++i) weights[i] = batch.weights[row + i];
    if (across) {
      const Matrix<T> transposed{transposed_.data, kLanes<T>};
      const Matrix<T> targets = transposed.from(2 * width_, 0);
      transpose(std::exchange(piece.outputs, transposed), count, width_, transposed);
      if (is_cost) transpose(std::exchange(piece.targets, targets), count, target_width_, targets);
      piece.results = transposed.from(width_, 0);
    }
    kernel(*this, piece);
    if (across) transpose(piece.results, width_, count, batch.results.from(row, 0));
    for (Index i = 0; is_cost && i < count; ++i) batch.costs[row + i] = costs[i];
  }
}

std::vector<std::string_view> cost_names() { return Costs::names(); }

template class Head<float>;
template class Head<double>;

}  // namespace fusemlp
