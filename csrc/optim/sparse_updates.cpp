// Sums the gradient of each touched input, and applies or stores it.
#include "optim/sparse_updates.hpp"

#include <numeric>

#include "kernels/vector.hpp"

namespace fusemlp {

// Returns a tensor's part of the mask of touched inputs.
inline Mask* touched_of(const Tensor& tensor, Mask* touched) {
  return touched + count_touched_words(tensor.offset, tensor.number);
}

// Collects the gradients of single inputs, and gives them to an updater a block at a time.
template <class T>
class SparseTarget {
 public:
  SparseTarget(const Tensor& tensor, const Updater<T>& updater, Matrix<T> sums)
      : tensor_(tensor),
        tracking_(updater.sparse),
        target_(updater.for_tensor(tensor)),
        sums_(sums) {}

  void prefetch(Index input) const {
    const Index step = tensor_.transposed ? 1 : kLineItems<T>;
    for (Index copy = 0; copy <= target_.slot_count; ++copy) {
      for (Index unit = 0; unit < std::min(tensor_.units(), 4 * step); unit += step) {
        __builtin_prefetch(start(copy, input) + unit * tensor_.unit_step(), 1);
      }
    }
  }

  // Adds an input to the block, and returns where to write its gradient.
  T* next(Index input) {
    if (count_ == kBlock) flush();
    if (tracking_.touched != nullptr) {
      touched_of(tensor_, tracking_.touched)[input / kMaskDepth] |= Mask{1} << input % kMaskDepth;
    }
    inputs_[count_] = static_cast<std::int32_t>(input);
    return sums_.at(count_++);
  }

  void flush() {
    tensor_.transposed ? apply_to_copy() : apply(target_, inputs_);
    count_ = 0;
  }

 private:
  static constexpr Index kBlock = SparseTerms<T>::kBlock;
  using Inputs = std::array<std::int32_t, kBlock>;

  // Returns where an input's items start, in the weights (copy 0) or in a slot of the optimizer.
  [[nodiscard]] T* start(Index copy, Index input) const {
    T* first = copy == 0 ? target_.values.data : target_.slots + (copy - 1) * target_.slot_step;
    return first + tensor_.place_of(input) - tensor_.offset;
  }

  // Updates a transposed tensor through a copy, since the rule needs an input's weights side by
  // side. A rule has two slots at most.
  void apply_to_copy() {
    constexpr Index kCopy = kBlock * kMostTransposedUnits;
    std::array<T, 3 * kCopy> copies;
    std::fill_n(copies.begin(), (1 + target_.slot_count) * kCopy, T{0});
    const auto for_each_item = [&](const auto& body) {
      for (Index copy = 0; copy <= target_.slot_count; ++copy) {
        for (Index unit = 0; unit < tensor_.rows; ++unit) {
          T* stored = start(copy, 0) + unit * tensor_.stride;
          for (Index i = 0; i < count_; ++i)
            body(stored[inputs_[i]], copies[copy * kCopy + i * kMostTransposedUnits + unit]);
        }
      }
    };
    TensorUpdate<T> packed = target_;
    packed.values = {copies.data(), kMostTransposedUnits};
    packed.slots = copies.data() + kCopy;
    packed.slot_step = kCopy;
    Inputs places;
    std::iota(places.begin(), places.end(), 0);
    for_each_item([](T& stored, T& copied) { copied = stored; });
    apply(packed, places);
    for_each_item([](T& stored, T& copied) { stored = copied; });
  }

  // Updates the block's inputs, whose weights are the rows `places` of the target.
  void apply(const TensorUpdate<T>& target, const Inputs& places) {
    const Index units = tensor_.units();
    const Matrix<T> values = target.values;
    target.functions.on_sparse_block(&target, {sums_, std::span(places).first(count_), units});
    if (tracking_.wrote_non_finite == nullptr) return;
    // A second slot is checked too, since an infinite second moment would silently stop Adam.
    const T* last = target.slot_count > 1 ? target.slots + target.slot_step : values.data;
    Vec<T> check(0);
    for_each_vector<T>({0, count_}, units, [&](Index i, Index column) {
      const Index at = places[i] * values.stride + column;
      check |=
          (load(values.data + at) - load(values.data + at)) | (load(last + at) - load(last + at));
    });
    if (!all(check == 0)) *tracking_.wrote_non_finite = true;
  }

  const Tensor& tensor_;
  const SparseTracking& tracking_;
  TensorUpdate<T> target_;
  Matrix<T> sums_;
  Inputs inputs_{};
  Index count_ = 0;
};

template <class T>
void update_sparsely(const Tensor& tensor, SparseTerms<T>& scratch, Matrix<T> batch,
                     const Updater<T>& updater) {
  SparseTarget<T> target(tensor, updater, scratch.sums);
  const std::span lists = scratch.group_by_input();
  const auto* terms = scratch.terms();
  const Index units = tensor.units();
  for (Index which = 0, fetched = 0; which < std::ssize(lists); ++which) {
    for (; fetched < std::min(which + machine::kInputsAhead, std::ssize(lists)); ++fetched) {
      target.prefetch(lists[fetched].input);
    }
    T* sums = target.next(lists[which].input);
    for (Index at = 0; at < units; at += kLanes<T>) {
      Vec<T> sum(0);
      for (Index next = lists[which].first; next >= 0; next = terms[next].next) {
        sum = fma(Vec<T>(terms[next].factor), load(batch.at(terms[next].row, at)), sum);
      }
      store(sums + at, first_lanes(sum, units - at));
    }
  }
  target.flush();
}

// Calls body(word, inputs) for each of this thread's words of the mask, and the inputs that it
// covers.
template <class T>
template <class Body>
void SparseGradient<T>::for_each_word(const Tensor& tensor, Rank rank, const Body& body) const {
  const InputShare share(tensor, rank);
  const Range all{0, tensor.inputs()};
  Mask* words = touched_of(tensor, touched_);
  for (Index run = 0; run < all.end; run += InputShare::kRun) {
    const Index end = share.has(run) ? all.block(run, InputShare::kRun).end : 0;
    for (Index first = run; first < end; first += kMaskDepth) {
      body(words[first / kMaskDepth], all.block(first, kMaskDepth));
    }
  }
}

// Calls body(input, gradient) for each of this thread's touched inputs.
template <class T>
template <class Body>
void SparseGradient<T>::for_each_touched(const Tensor& tensor, Rank rank, const Body& body) const {
  for_each_word(tensor, rank, [&](Mask word, Range inputs) {
    for (; word != 0; word &= word - 1) {
      const Index input = inputs.begin + std::countr_zero(word);
      body(input, gradient_ + tensor.place_of(input));
    }
  });
}

template <class T>
void SparseGradient<T>::clear(Rank rank) const {
  for (const Tensor& tensor : tensors_) {
    for_each_touched(tensor, rank, [&](Index /*input*/, T* items) {
      for (Index unit = 0; unit < tensor.units(); ++unit) items[unit * tensor.unit_step()] = 0;
    });
    for_each_word(tensor, rank, [](Mask& word, Range /*inputs*/) { word = 0; });
  }
}

template <class T>
void SparseGradient<T>::touch_all(const Tensor& tensor, Rank rank) const {
  for_each_word(tensor, rank,
                [](Mask& word, Range inputs) { word = ~Mask{0} >> (kMaskDepth - inputs.size()); });
}

template <class T>
void SparseGradient<T>::touch_nonzeros(Rank rank) const {
  for (const Tensor& tensor : tensors_) {
    for_each_word(tensor, rank, [&](Mask& word, Range inputs) {
      word = 0;
      for (Index input = inputs.begin; input < inputs.end; ++input) {
        const T* items = gradient_ + tensor.place_of(input);
        for (Index unit = 0; unit < tensor.units(); ++unit) {
          word |= Mask{items[unit * tensor.unit_step()] != 0} << (input - inputs.begin);
        }
      }
    });
  }
}

template <class T>
void SparseGradient<T>::measure(std::span<double, InputShare::kBuckets> squares, Rank rank) const {
  std::array<double, InputShare::kBuckets> sums{};
  for (const Tensor& tensor : tensors_) {
    const InputShare share(tensor, rank);
    for_each_touched(tensor, rank, [&](Index input, const T* items) {
      double sum = 0;
      for (Index unit = 0; unit < tensor.units(); ++unit) {
        const double item = items[unit * tensor.unit_step()];
        sum += item * item;
      }
      sums[share.bucket_of(input)] += sum;
    });
  }
  for (Index own = rank.index; own < InputShare::kBuckets; own += rank.size)
    squares[own] = sums[own];
}

template <class T>
void SparseGradient<T>::apply(T factor, const Updater<T>& updater, Rank rank,
                              SparseTerms<T>& scratch) const {
  for (const Tensor& tensor : tensors_) {
    SparseTarget<T> target(tensor, updater, scratch.sums);
    for_each_touched(tensor, rank, [&](Index input, const T* items) {
      target.prefetch(input);
      T* sum = target.next(input);
      store(sum + (vectors_for<T>(tensor.units()) - 1) * kLanes<T>, Vec<T>(0));
      for (Index unit = 0; unit < tensor.units(); ++unit) {
        sum[unit] = items[unit * tensor.unit_step()] * factor;
      }
    });
    target.flush();
  }
}

template decltype(update_sparsely<float>) update_sparsely<float>;
template decltype(update_sparsely<double>) update_sparsely<double>;
template class SparseGradient<float>;
template class SparseGradient<double>;

}  // namespace fusemlp
