// Sparse updates, which change only the weights of the inputs that a batch touches. An input is a
// column of a sparse batch, or a code of an embedding table, and it has one weight for each unit.
#pragma once

#include <bit>
#include <span>
#include <utility>

#include "optim/updater.hpp"
#include "parallel/team.hpp"

namespace fusemlp {

// The inputs of a tensor that one thread updates. Inputs come in runs, whose bits fill one cache
// line of the mask of touched inputs. Each run belongs to a fixed bucket, and each bucket to a
// thread, so a sum over inputs can have an order that does not depend on the team.
class InputShare {
 public:
  static constexpr Index kRun = 8 * kCacheLine;
  static constexpr Index kBuckets = 64;

  InputShare(const Tensor& tensor, Rank rank) : first_(tensor.number) {
    for (Index bucket = rank.index; bucket < kBuckets; bucket += rank.size) {
      buckets_ |= Mask{1} << bucket;
    }
  }

  [[nodiscard]] Index bucket_of(Index input) const {
    return (input / kRun + first_) & (kBuckets - 1);
  }
  [[nodiscard]] bool has(Index input) const { return (buckets_ >> bucket_of(input) & 1U) != 0; }

 private:
  Index first_;
  Mask buckets_ = 0;
};

// Collects the terms of one thread's part of a sparse gradient. An input's gradient is a sum of
// terms, each of which is a factor times one row of the gradient by the layer's outputs.
template <class T>
class SparseTerms {
 public:
  struct Term {
    T factor;
    std::int32_t row;
    // This is the same input's next term, or -1. Before group_by_input(), it is the input itself.
    std::int32_t next;
  };
  // The linked list of one input's terms, and that input's cell in the hash table.
  struct TermList {
    std::int32_t input;
    std::int32_t first;
    std::int32_t last;
    std::uint32_t cell;
  };

  // The updater gets the gradients of this many inputs at a time.
  static constexpr Index kBlock = 16;

  void reserve(Index count, Index units) {
    if (sums.stride < units) sums = Buffer<T>(kBlock, units);
    if (count == 0 || count < std::ssize(terms_)) return;
    if (count >= Index{1} << 29) throw std::length_error("A batch has too many nonzeros.");
    table_.assign(std::bit_ceil<std::size_t>(4 * count), -1);
    lists_.resize(count);
    terms_.resize(count + 1);
  }

  // Adds a term if it is wanted. There is no branch, since half of the terms may be another
  // thread's.
  void add_if(bool is_wanted, Index input, Index row, T factor) {
    terms_[count_] = {factor, static_cast<std::int32_t>(row), static_cast<std::int32_t>(input)};
    count_ += is_wanted ? 1 : 0;
  }

  // Links each input's terms in the order in which they came. The lists last until the next
  // add_if().
  std::span<const TermList> group_by_input() {
    std::int32_t lists = 0;
    const auto count = static_cast<std::int32_t>(std::exchange(count_, 0));
    for (std::int32_t number = 0; number < count; ++number) {
      const std::int32_t input = std::exchange(terms_[number].next, -1);
      // The table uses Fibonacci hashing and linear probing.
      std::size_t cell = static_cast<std::uint64_t>(input) * 0x9E3779B97F4A7C15U >> 32U;
      while (table_[cell &= table_.size() - 1] >= 0 && lists_[table_[cell]].input != input) ++cell;
      if (table_[cell] >= 0) {
        terms_[std::exchange(lists_[table_[cell]].last, number)].next = number;
      } else {
        lists_[table_[cell] = lists++] = {input, number, number, static_cast<std::uint32_t>(cell)};
      }
    }
    const std::span<const TermList> found = std::span(lists_).first(lists);
    for (const TermList& list : found) table_[list.cell] = -1;
    return found;
  }

  [[nodiscard]] const Term* terms() const { return terms_.data(); }

  Buffer<T> sums;

 private:
  Index count_ = 0;
  std::vector<Term> terms_;
  std::vector<TermList> lists_;
  // Each cell of this hash table holds the number of a list, or -1.
  std::vector<std::int32_t> table_;
};

// Sums each input's terms over the rows of `batch`, gives the sums to the updater, and clears the
// terms.
template <class T>
void update_sparsely(const Tensor& tensor, SparseTerms<T>& scratch, Matrix<T> batch,
                     const Updater<T>& updater);

// A view of the stored gradient of tensors that update sparsely. It is zero but for the inputs
// whose bit is set in the mask `touched`. Each thread of a team calls a method with its own rank.
template <class T>
class SparseGradient {
 public:
  SparseGradient(std::span<const Tensor> tensors, T* gradient, Mask* touched)
      : tensors_(tensors), gradient_(gradient), touched_(touched) {}

  void clear(Rank rank) const;
  void touch_all(const Tensor& tensor, Rank rank) const;
  void touch_nonzeros(Rank rank) const;

  // Sets the sum of the squares in each bucket.
  void measure(std::span<double, InputShare::kBuckets> squares, Rank rank) const;

  void apply(T factor, const Updater<T>& updater, Rank rank, SparseTerms<T>& scratch) const;

 private:
  template <class Body>
  void for_each_word(const Tensor& tensor, Rank rank, const Body& body) const;
  template <class Body>
  void for_each_touched(const Tensor& tensor, Rank rank, const Body& body) const;

  std::span<const Tensor> tensors_;
  T* gradient_;
  Mask* touched_;
};

// Returns the length, in words, of the mask of touched inputs for a model of `size` parameters.
constexpr Index count_touched_words(Index size, Index tensors) {
  return size / kMaskDepth + 2 * tensors;
}

}  // namespace fusemlp
