#include "optim/row_updates.hpp"

#include <numeric>

#include "kernels/vector.hpp"

namespace fusemlp {

inline Mask* marks_of(const Tensor& tensor, Mask* marks) {
  return marks + count_marks(tensor.offset, tensor.number);
}

// Collects the gradients of single rows, and hands them to an updater a block at a time.
template <class T>
class RowTarget {
 public:
  RowTarget(const Tensor& tensor, const Updater<T>& updater, Matrix<T> sums)
      : tensor_(tensor), step_(updater.rows), target_(updater.of(tensor)), sums_(sums) {}

  void prefetch(Index row) const {
    const Index step = tensor_.transposed ? 1 : kLineItems<T>;
    for (Index copy = 0; copy <= target_.slot_count; ++copy) {
      for (Index unit = 0; unit < std::min(tensor_.units(), 4 * step); unit += step) {
        __builtin_prefetch(start(copy, row) + unit * tensor_.unit_step(), 1);
      }
    }
  }

  // Where to write that row's gradient.
  T* next(Index row) {
    if (count_ == kBlock) flush();
    if (step_.marks != nullptr) {
      marks_of(tensor_, step_.marks)[row / kMaskDepth] |= Mask{1} << row % kMaskDepth;
    }
    rows_[count_] = static_cast<std::int32_t>(row);
    return sums_.at(count_++);
  }

  void flush() {
    if (tensor_.transposed) {
      apply_to_copy();
    } else {
      apply(target_, rows_);
    }
    count_ = 0;
  }

 private:
  static constexpr Index kBlock = RowTerms<T>::kBlock;
  using Rows = std::array<std::int32_t, kBlock>;

  // Of a row, in the values (copy 0) or in a slot.
  [[nodiscard]] T* start(Index copy, Index row) const {
    T* first = copy == 0 ? target_.values.data : target_.slots + (copy - 1) * target_.slot_step;
    return first + tensor_.place_of(row) - tensor_.offset;
  }

  // The rule needs each row in one piece. It has two slots at most.
  void apply_to_copy() {
    constexpr Index kCopy = kBlock * kMostTransposedUnits;
    std::array<T, 3 * kCopy> room;
    std::fill_n(room.begin(), (1 + target_.slot_count) * kCopy, T{0});
    const auto for_each_item = [&](const auto& body) {
      for (Index copy = 0; copy <= target_.slot_count; ++copy) {
        for (Index unit = 0; unit < tensor_.rows; ++unit) {
          T* stored = start(copy, 0) + unit * tensor_.stride;
          for (Index i = 0; i < count_; ++i)
            body(stored[rows_[i]], room[copy * kCopy + i * kMostTransposedUnits + unit]);
        }
      }
    };
    TensorUpdate<T> packed = target_;
    packed.values = {room.data(), kMostTransposedUnits};
    packed.slots = room.data() + kCopy;
    packed.slot_step = kCopy;
    Rows places;
    std::iota(places.begin(), places.end(), 0);
    for_each_item([](T& stored, T& copied) { copied = stored; });
    apply(packed, places);
    for_each_item([](T& stored, T& copied) { stored = copied; });
  }

  // The target has the rows at these places.
  void apply(const TensorUpdate<T>& target, const Rows& places) {
    const Index units = tensor_.units();
    const Matrix<T> values = target.values;
    target.functions.on_rows(&target, {sums_, std::span(places).first(count_), units});
    if (step_.has_broken == nullptr) return;
    // As in a scan of all the weights, a second slot is checked too.
    const T* last = target.slot_count > 1 ? target.slots + target.slot_step : values.data;
    Vec<T> check(0);
    for_each_vector<T>({0, count_}, units, [&](Index i, Index column) {
      const Index at = places[i] * values.stride + column;
      check |=
          (load(values.data + at) - load(values.data + at)) | (load(last + at) - load(last + at));
    });
    if (!all(check == 0)) *step_.has_broken = true;
  }

  const Tensor& tensor_;
  const RowStep& step_;
  TensorUpdate<T> target_;
  Matrix<T> sums_;
  Rows rows_{};
  Index count_ = 0;
};

template <class T>
void update_rows(const Tensor& tensor, RowTerms<T>& room, Matrix<T> batch,
                 const Updater<T>& updater) {
  RowTarget<T> target(tensor, updater, room.sums);
  const std::span chains = room.link();
  const auto* terms = room.terms();
  const Index units = tensor.units();
  for (Index which = 0, fetched = 0; which < std::ssize(chains); ++which) {
    for (; fetched < std::min(which + machine::kRowsAhead, std::ssize(chains)); ++fetched) {
      target.prefetch(chains[fetched].row);
    }
    T* sums = target.next(chains[which].row);
    for (Index at = 0; at < units; at += kLanes<T>) {
      Vec<T> sum(0);
      for (Index next = chains[which].first; next >= 0; next = terms[next].next) {
        sum = fma(Vec<T>(terms[next].factor), load(batch.at(terms[next].batch_row, at)), sum);
      }
      store(sums + at, first_lanes(sum, units - at));
    }
  }
  target.flush();
}

// Calls body(word of marks, the rows that it is for).
template <class T>
template <class Body>
void StoredRows<T>::for_each_word(const Tensor& tensor, Rank rank, const Body& body) const {
  const RowShare share(tensor, rank);
  const Range all{0, tensor.inputs()};
  Mask* words = marks_of(tensor, marks_);
  for (Index run = 0; run < all.end; run += RowShare::kRun) {
    const Index end = share.has(run) ? all.block(run, RowShare::kRun).end : 0;
    for (Index first = run; first < end; first += kMaskDepth) {
      body(words[first / kMaskDepth], all.block(first, kMaskDepth));
    }
  }
}

// Calls body(row, its gradient).
template <class T>
template <class Body>
void StoredRows<T>::for_each_marked(const Tensor& tensor, Rank rank, const Body& body) const {
  for_each_word(tensor, rank, [&](Mask word, Range rows) {
    for (; word != 0; word &= word - 1) {
      const Index row = rows.begin + std::countr_zero(word);
      body(row, gradient_ + tensor.place_of(row));
    }
  });
}

template <class T>
void StoredRows<T>::clear(Rank rank) const {
  for (const Tensor& tensor : tensors_) {
    for_each_marked(tensor, rank, [&](Index /*row*/, T* items) {
      for (Index unit = 0; unit < tensor.units(); ++unit) items[unit * tensor.unit_step()] = 0;
    });
    for_each_word(tensor, rank, [](Mask& word, Range /*rows*/) { word = 0; });
  }
}

template <class T>
void StoredRows<T>::mark_all(const Tensor& tensor, Rank rank) const {
  for_each_word(tensor, rank,
                [](Mask& word, Range rows) { word = ~Mask{0} >> (kMaskDepth - rows.size()); });
}

template <class T>
void StoredRows<T>::mark_nonzeros(Rank rank) const {
  for (const Tensor& tensor : tensors_) {
    for_each_word(tensor, rank, [&](Mask& word, Range rows) {
      word = 0;
      for (Index row = rows.begin; row < rows.end; ++row) {
        const T* items = gradient_ + tensor.place_of(row);
        for (Index unit = 0; unit < tensor.units(); ++unit) {
          word |= Mask{items[unit * tensor.unit_step()] != 0} << (row - rows.begin);
        }
      }
    });
  }
}

template <class T>
void StoredRows<T>::measure(std::span<double, RowShare::kBuckets> squares, Rank rank) const {
  std::array<double, RowShare::kBuckets> sums{};
  for (const Tensor& tensor : tensors_) {
    const RowShare share(tensor, rank);
    for_each_marked(tensor, rank, [&](Index row, const T* items) {
      double sum = 0;
      for (Index unit = 0; unit < tensor.units(); ++unit) {
        const double item = items[unit * tensor.unit_step()];
        sum += item * item;
      }
      sums[share.bucket_of(row)] += sum;
    });
  }
  for (Index own = rank.index; own < RowShare::kBuckets; own += rank.size) squares[own] = sums[own];
}

template <class T>
void StoredRows<T>::apply(T factor, const Updater<T>& updater, Rank rank, RowTerms<T>& room) const {
  for (const Tensor& tensor : tensors_) {
    RowTarget<T> target(tensor, updater, room.sums);
    for_each_marked(tensor, rank, [&](Index row, const T* items) {
      target.prefetch(row);
      T* sum = target.next(row);
      store(sum + (vectors_for<T>(tensor.units()) - 1) * kLanes<T>, Vec<T>(0));
      for (Index unit = 0; unit < tensor.units(); ++unit) {
        sum[unit] = items[unit * tensor.unit_step()] * factor;
      }
    });
    target.flush();
  }
}

template void update_rows(const Tensor&, RowTerms<float>&, Matrix<float>, const Updater<float>&);
template void update_rows(const Tensor&, RowTerms<double>&, Matrix<double>, const Updater<double>&);
template class StoredRows<float>;
template class StoredRows<double>;

}  // namespace fusemlp
