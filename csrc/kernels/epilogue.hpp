// An epilogue receives each finished vector of a product: epilogue(row, column, sum).
//
// A cheap one is a template argument of the tile and runs in registers. Any other is wrapped in
// Deferred and runs on the tile's sums in L1, so that it costs one instantiation in all.
#pragma once

#include "kernels/matrix.hpp"

namespace fusemlp {

// Finished sums, and their place in the whole product.
template <class T>
struct Block {
  Matrix<T> sums;
  Range rows;
  Range columns;
};

// What a product may know of an epilogue.
template <class T>
struct Footprint {
  std::array<const T*, 3> written{};  // matrices that it touches at (row, column)
  const T* read = nullptr;
  Index stride = 0;
  bool ignores_zero = false;  // a sum of zero changes nothing
};

template <class T>
using BlockFunction = void (*)(const void* context, const Block<T>& block);

// Runs the Epilogue made from `context` on a block.
template <class T, class Epilogue>
void run_on_block(const void* context, const Block<T>& block) {
  const Epilogue epilogue(*static_cast<const typename Epilogue::Context*>(context));
  const Block<T> own = block;  // which no store can alias
  for_each_vector<T>({0, own.rows.size()}, own.columns.size(), [&](Index row, Index column) {
    epilogue(own.rows.begin + row, own.columns.begin + column, load(own.sums.at(row, column)));
  });
}

template <class T>
struct Deferred {
  BlockFunction<T> function;
  const void* context;
  Footprint<T> footprint{};

  void operator()(const Block<T>& block) const { function(context, block); }
};

}  // namespace fusemlp
