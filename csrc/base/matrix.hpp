// Row-major views and the buffers behind them.
//
// Every matrix pads its rows to whole cache lines, and the padding holds zeros. Kernels therefore
// work on whole vectors and need no edge cases along a row.
#pragma once

#include <cstring>
#include <memory>
#include <new>

#include "base/machine.hpp"

namespace fusemlp {

using machine::kCacheLine;

// A view of a row-major matrix, whose rows start `stride` items apart. It does not know its size.
template <class T>
struct Matrix {
  T* data = nullptr;
  Index stride = 0;

  [[nodiscard]] T* at(Index row, Index column = 0) const { return data + row * stride + column; }
  [[nodiscard]] Matrix from(Index row, Index column) const { return {at(row, column), stride}; }
};

template <class T>
constexpr Index kBytes = sizeof(T);

// The number of items in a cache line.
template <class T>
constexpr Index kLineItems = kCacheLine / kBytes<T>;

// The stride of a matrix is an odd number of cache lines, so that a column spreads over all the
// sets of a cache.
template <class T>
constexpr Index padded_stride(Index width) {
  return (ceil_div(width, kLineItems<T>) | 1) * kLineItems<T>;
}

struct FreeLines {
  void operator()(void* lines) const { operator delete(lines, std::align_val_t{kCacheLine}); }
};

[[gnu::noinline]] inline void* zeroed_lines(Index bytes) {
  return std::memset(operator new(bytes, std::align_val_t{kCacheLine}), 0, bytes);
}

// A zeroed matrix that owns its memory. A spare line at the end lets a vector load start anywhere.
template <class T>
class Buffer : public Matrix<T> {
 public:
  Buffer() = default;
  explicit Buffer(Index width) : Buffer(1, width) {}
  Buffer(Index rows, Index width)
      : lines_(zeroed_lines(rows * padded_stride<T>(width) * kBytes<T> + kCacheLine)) {
    this->data = static_cast<T*>(lines_.get());
    this->stride = padded_stride<T>(width);
  }

  // Returns a buffer that uses the memory of another, which must outlive it.
  static Buffer borrowing(Matrix<T> other) {
    Buffer buffer;
    static_cast<Matrix<T>&>(buffer) = other;
    return buffer;
  }

 private:
  std::unique_ptr<void, FreeLines> lines_;
};

}  // namespace fusemlp
