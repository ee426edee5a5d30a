// Compiles each optimizer's rule into an epilogue, and computes the coefficients of a step.
#include "optim/updater.hpp"

#include "kernels/tile.hpp"
#include "optim/rules.hpp"

namespace fusemlp {
namespace {

// Adds the penalties to a gradient, and changes the weights as the rule says.
template <class T, class Optimizer, bool Plain>
class Update {
 public:
  using Context = TensorUpdate<T>;

  explicit Update(const Context& target)
      : weights_(target.values),
        slots_(target.slots),
        slot_step_(target.slot_step),
        c_(target.coefficients.template as<Vec<T>>()) {}

  [[gnu::always_inline]] void operator()(Index row, Index column, Vec<T> gradient) const {
    const Index at = row * weights_.stride + column;
    const Vec<T> weight = load(weights_.data + at);
    gradient = fma(c_.twice_l2, weight, gradient);
    if constexpr (!Plain) gradient += select(weight == 0, Vec<T>(0), copysign(c_.l1, weight));
    std::array<Vec<T>, Optimizer::slots> state;
#pragma GCC unroll 4
    for (int slot = 0; slot < Optimizer::slots; ++slot) {
      state[slot] = load(slots_ + slot * slot_step_ + at);
    }
    Vec<T> change = Optimizer::change(gradient, state, c_);
    if constexpr (!Plain) change = fnma(c_.decay, weight, change);
    store(weights_.data + at, weight + change);
#pragma GCC unroll 4
    for (int slot = 0; slot < Optimizer::slots; ++slot) {
      store(slots_ + slot * slot_step_ + at, state[slot]);
    }
  }

 private:
  Matrix<T> weights_;
  T* slots_;
  Index slot_step_;
  Coefficients<Vec<T>> c_;
};

// Keeps the gradient itself, in place of what is there or added to it.
template <class T, bool Add>
class KeepGradient {
 public:
  using Context = TensorUpdate<T>;

  explicit KeepGradient(const Context& target) : kept_(target.values) {}

  [[gnu::always_inline]] void operator()(Index row, Index column, Vec<T> gradient) const {
    if constexpr (Add) gradient += load(kept_.at(row, column));
    store(kept_.at(row, column), gradient);
  }

 private:
  Matrix<T> kept_;
};

template <class T, class Operation>
void run_on_sparse_block(const void* context, const SparseBlock<T>& block) {
  const Operation operation(*static_cast<const TensorUpdate<T>*>(context));
  // No store can alias this copy, so it stays in registers.
  const SparseBlock<T> own = block;
  for_each_vector<T>({0, std::ssize(own.inputs)}, own.width, [&](Index row, Index column) {
    operation(own.inputs[row], column, load(own.sums.at(row, column)));
  });
}

template <class T, class Operation>
constexpr UpdateFunctions<T> kFunctions{run_on_block<T, Operation>,
                                        run_on_sparse_block<T, Operation>};

}  // namespace

template <class T>
Rule<T>::Rule(RuleSpec given) : spec(std::move(given)) {
  Optimizers::find(spec.name, [&]<class Optimizer>(Optimizer) {
    plain = kFunctions<T, Update<T, Optimizer, true>>;
    general = kFunctions<T, Update<T, Optimizer, false>>;
    // Only a rule without state leaves a tile enough registers.
    if constexpr (Optimizer::slots == 0) plain_tiles = &kTiles<T, Update<T, Optimizer, true>>;
    slots = Optimizer::slots;
    corrects_bias = requires { Optimizer::corrects_bias; };
  });
}

template <class T>
double Rule<T>::safe_gradient_norm(const StepSettings& settings, double rate_factor,
                                   double clip_norm) const {
  // The square of this, which Adam and SOAP keep, is 2^48 times short of the largest float.
  constexpr double kLargestNorm = 0x1p40;
  // Ordinary training stays far below this, since the norm of its gradient is overestimated by 10
  // to 100 times.
  constexpr double kLargestChange = 256;
  const double rate = settings.rate * rate_factor;
  const bool penalties_are_mild = std::max(settings.l1, settings.l2) <= kLargestChange &&
                                  rate * (settings.decay + settings.l1 + 2 * settings.l2) <= 1;
  if (!penalties_are_mild) return -1;
  if (!corrects_bias) {
    const double norm = std::min(kLargestChange * (1 - settings.momentum) / rate, kLargestNorm);
    return clip_norm > 0 && clip_norm <= norm ? kLargestNorm : norm;
  }
  // Adam moves a weight by a small multiple of its rate, unless the second moment fades sooner than
  // the first, or underflows beside a tiny epsilon.
  const bool is_bounded = rate <= 1 && settings.momentum * settings.momentum <= spec.beta2 &&
                          spec.epsilon * spec.epsilon >= std::numeric_limits<T>::min();
  return is_bounded ? kLargestNorm : -1;
}

std::vector<std::string_view> rule_names() { return Optimizers::names(); }

template <class T>
Coefficients<T> Updater<T>::coefficients(std::int64_t updates) const {
  const StepSettings& settings = *settings_;
  const RuleSpec& spec = rule_->spec;
  double rate = settings.rate;
  double epsilon = spec.epsilon;
  if (rule_->corrects_bias) {
    const double root = std::sqrt(bias_correction(spec.beta2, updates));
    rate *= root / bias_correction(settings.momentum, updates);
    if (spec.corrects_epsilon) epsilon *= root;
  }
  return {.rate = static_cast<T>(rate),
          .momentum = static_cast<T>(settings.momentum),
          .momentum_gap = static_cast<T>(1 - settings.momentum),
          .beta2 = static_cast<T>(spec.beta2),
          .beta2_gap = static_cast<T>(1 - spec.beta2),
          .epsilon = std::max(static_cast<T>(epsilon), std::numeric_limits<T>::min()),
          .l1 = static_cast<T>(settings.l1),
          .twice_l2 = static_cast<T>(2 * settings.l2),
          .decay = static_cast<T>(settings.rate * settings.decay)};
}

template <class T>
Updater<T>::Updater(const Rule<T>& rule, const StepSettings& settings, std::int64_t updates,
                    const std::int64_t* missed, T* parameters, T* slots, Index size)
    : rule_(&rule),
      settings_(&settings),
      updates_(updates),
      missed_(missed),
      whole_{{parameters}, slots, rule.slots, size, coefficients(updates)} {
  const bool plain = settings.l1 == 0 && settings.decay == 0;
  whole_.functions = plain ? rule.plain : rule.general;
  whole_.tiles = plain ? rule.plain_tiles : nullptr;
  whole_.ignores_zero = plain && rule.slots == 0 && settings.l2 == 0;
}

template <class T>
Updater<T>::Updater(T* gradient, bool add)
    : adds_(add),
      whole_{.values = {gradient},
             .functions =
                 add ? kFunctions<T, KeepGradient<T, true>> : kFunctions<T, KeepGradient<T, false>>,
             .ignores_zero = add} {}

template struct Rule<float>;
template struct Rule<double>;
template class Updater<float>;
template class Updater<double>;

}  // namespace fusemlp
