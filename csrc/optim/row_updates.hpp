// Updates of a tensor that cost by the rows that a batch touches: those of a sparse first layer's
// inputs, or of an embedding's codes. If the tensor is transposed, such a row is stored as a
// column.
#pragma once

#include <bit>
#include <span>

#include "optim/updater.hpp"
#include "parallel/team.hpp"

namespace fusemlp {

// Rows come in runs that fill a cache line of marks, and the runs are dealt into fixed buckets. So
// a sum over rows can have an order that does not depend on the team.
class RowShare {
 public:
  static constexpr Index kRun = 8 * kCacheLine;
  static constexpr Index kBuckets = 64;

  RowShare(const Tensor& tensor, Rank rank) : first_(tensor.number) {
    for (Index bucket = rank.index; bucket < kBuckets; bucket += rank.size) {
      buckets_ |= Mask{1} << bucket;
    }
  }

  [[nodiscard]] Index bucket_of(Index row) const { return (row / kRun + first_) & (kBuckets - 1); }
  [[nodiscard]] bool has(Index row) const { return (buckets_ >> bucket_of(row) & 1U) != 0; }

 private:
  Index first_;
  Mask buckets_ = 0;
};

// One thread's terms of the gradient of some rows. A term is a factor times a row of the batch.
template <class T>
class RowTerms {
 public:
  struct Term {
    T factor;
    std::int32_t batch_row;
    std::int32_t next;  // the term after it of the same row, or -1; before link(), that row
  };
  struct Chain {
    std::int32_t row;
    std::int32_t first;
    std::int32_t last;
    std::uint32_t slot;
  };

  // The rows whose sums go to the rule at a time.
  static constexpr Index kBlock = 16;

  void reserve(Index count, Index units) {
    if (sums.stride < units) sums = Buffer<T>(kBlock, units);
    if (count == 0 || count < std::ssize(terms_)) return;
    if (count >= Index{1} << 29) throw std::length_error("A batch has too many nonzeros.");
    slots_.assign(std::bit_ceil<std::size_t>(4 * count), -1);
    chains_.resize(count);
    terms_.resize(count + 1);
  }

  // Without a branch, since half of the terms may be another thread's.
  void add_if(bool is_wanted, Index row, Index batch_row, T factor) {
    terms_[count_] = {factor, static_cast<std::int32_t>(batch_row), static_cast<std::int32_t>(row)};
    count_ += is_wanted ? 1 : 0;
  }

  // Joins the terms of each row in the order in which they came. They last until the next add_if().
  std::span<const Chain> link() {
    std::int32_t chains = 0;
    const auto count = static_cast<std::int32_t>(std::exchange(count_, 0));
    for (std::int32_t number = 0; number < count; ++number) {
      const std::int32_t row = std::exchange(terms_[number].next, -1);
      // Fibonacci hashing, with linear probing.
      std::size_t slot = static_cast<std::uint64_t>(row) * 0x9E3779B97F4A7C15U >> 32U;
      while (slots_[slot &= slots_.size() - 1] >= 0 && chains_[slots_[slot]].row != row) ++slot;
      if (slots_[slot] >= 0) {
        terms_[std::exchange(chains_[slots_[slot]].last, number)].next = number;
      } else {
        chains_[slots_[slot] = chains++] = {row, number, number, static_cast<std::uint32_t>(slot)};
      }
    }
    const std::span<const Chain> found = std::span(chains_).first(chains);
    for (const Chain& chain : found) slots_[chain.slot] = -1;
    return found;
  }

  [[nodiscard]] const Term* terms() const { return terms_.data(); }

  Buffer<T> sums;

 private:
  Index count_ = 0;
  std::vector<Term> terms_;
  std::vector<Chain> chains_;
  std::vector<std::int32_t> slots_;  // the number of a chain, or -1
};

// Sums each row's terms, with the rows of `batch`, and hands that to the updater. It clears them.
template <class T>
void update_rows(const Tensor& tensor, RowTerms<T>& room, Matrix<T> batch,
                 const Updater<T>& updater);

// A stored gradient of such tensors. It is zero but in the rows that are marked as touched. Each
// thread of a team calls these for its own share.
template <class T>
class StoredRows {
 public:
  StoredRows(std::span<const Tensor> tensors, T* gradient, Mask* marks)
      : tensors_(tensors), gradient_(gradient), marks_(marks) {}

  void clear(Rank rank) const;
  void mark_all(const Tensor& tensor, Rank rank) const;
  void mark_nonzeros(Rank rank) const;

  // Sets the sum of the squares in each bucket.
  void measure(std::span<double, RowShare::kBuckets> squares, Rank rank) const;

  void apply(T factor, const Updater<T>& updater, Rank rank, RowTerms<T>& room) const;

 private:
  template <class Body>
  void for_each_word(const Tensor& tensor, Rank rank, const Body& body) const;
  template <class Body>
  void for_each_marked(const Tensor& tensor, Rank rank, const Body& body) const;

  std::span<const Tensor> tensors_;
  T* gradient_;
  Mask* marks_;
};

// The words that the marks of a model need.
constexpr Index count_marks(Index size, Index tensors) { return size / kMaskDepth + 2 * tensors; }

}  // namespace fusemlp
