// For each of the first columns x, appends a vector that is interpolated between the two nearest
// points of an even grid from -1 to 1, and summed over several grids. Tensors: one for each grid,
// with a row for each column, which holds the vectors of its points one after another.
#include "layers/embedding.hpp"
#include "layers/kinds.hpp"

namespace fusemlp {
namespace {

template <class T>
class GridEmbedding : public Embedding<T> {
  using Stage<T>::spec_;

 public:
  explicit GridEmbedding(const StageContext<T>& context)
      : Embedding<T>(context, {0, context.spec.tensors.at(0).rows}, context.in.width),
        columns_(spec_.tensors[0].rows),
        size_((context.out.width - context.in.width) / columns_),
        grids_(spec_.tensors.size()) {
    for (std::size_t which = 0; which < grids_.size(); ++which) {
      const Tensor& tensor = spec_.tensors[which];
      const bool learns = context.out.has_gradient && !tensor.is_frozen;
      const Index pieces = tensor.columns / size_ - 1;
      grids_[which] = {context.tensor(which), static_cast<T>(pieces),
                       Buffer<std::int32_t>(context.rows, columns_),
                       Buffer<T>(context.rows, columns_),
                       Buffer<T>(learns ? columns_ : 0, tensor.columns)};
    }
  }

  void update(Index rows, const Updater<T>& updater, Rank rank, Partition /*partition*/,
              Workspace<T>& /*workspace*/) override {
    const Range mine = rank.part_of({0, columns_});
    for (std::size_t which = 0; which < grids_.size(); ++which) {
      const Tensor& tensor = spec_.tensors[which];
      if (tensor.is_frozen || mine.empty()) continue;
      const Grid& grid = grids_[which];
      const Matrix<T> sums = grid.sums;
      std::fill(sums.at(mine.begin), sums.at(mine.end), T{0});
      add_gradient(grid, {0, rows}, mine, sums);
      updater.for_tensor(tensor).epilogue()({sums.from(mine.begin, 0), mine, {0, tensor.columns}});
    }
  }

  void pack_gradient(Range rows, const PackedGradient<T>& to) const override {
    for (std::size_t which = 0; which < grids_.size(); ++which) {
      const Tensor& tensor = spec_.tensors[which];
      if (tensor.is_frozen) continue;
      const Matrix<T> sums = grids_[which].sums;
      std::fill(sums.at(0), sums.at(columns_), T{0});
      add_gradient(grids_[which], rows, {0, columns_}, sums);
      for (Index point = 0; point < tensor.columns; ++point) {
        for (Index column = 0; column < columns_; ++column)
          *to.of(tensor).at(point, column) = *sums.at(column, point);
      }
    }
  }

  [[nodiscard]] Index cycles() const override {
    return machine::kPlainVector * columns_ * std::ssize(grids_) * ceil_div(size_, kShortLanes);
  }

 private:
  struct Grid {
    Matrix<T> points;
    T pieces = 0;
    // For each number, this is where the grid point below it starts in a row of `points`.
    Buffer<std::int32_t> places;
    // For each number, this is how far it lies towards the next point, from 0 to 1.
    Buffer<T> shares;
    Buffer<T> sums;
  };

  // A few values of a grid point's vector, which is usually too short to fill a SIMD vector.
  static constexpr int kShortLanes = 4;
  struct ShortVector {
    using Values [[gnu::vector_size(kShortLanes * sizeof(T))]] = T;
    Values values;
    void write(T* to, int count) const { std::memcpy(to, &values, count * sizeof(T)); }
  };

  static ShortVector read(const T* from, int count) {
    ShortVector result{};
    std::memcpy(&result.values, from, count * sizeof(T));
    return result;
  }

  template <class Body>
  [[gnu::always_inline, gnu::flatten]] void for_each_short_vector(const Grid& grid, Index row,
                                                                  Range columns, Matrix<T> points,
                                                                  const Body& body) const {
    const std::int32_t* places = grid.places.at(row);
    const T* shares = grid.shares.at(row);
    const Index size = size_;
    for (Index i = 0; i < size; i += kShortLanes) {
      with_constant<kShortLanes>(size - i, [&](auto count) {
        for (Index column = columns.begin; column < columns.end; ++column) {
          T* low = points.at(column, places[column] + i);
          body(low, low + size, shares[column], column * size + i, count);
        }
      });
    }
  }

  // Adds the gradient of some rows to the points of some columns, which are laid out like a grid's.
  void add_gradient(const Grid& grid, Range rows, Range columns, Matrix<T> sums) const {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const T* gradient = this->embedded_gradient().at(row);
      const auto add = [&](T* low, T* high, T share, Index at, auto count) {
        const auto terms = read(gradient + at, count).values;
        ShortVector{read(low, count).values + (terms - terms * share)}.write(low, count);
        ShortVector{read(high, count).values + terms * share}.write(high, count);
      };
      for_each_short_vector(grid, row, columns, sums, add);
    }
  }

  void embed(Index row, T* to) override {
    const T* numbers = this->source_row(row);
    const auto size = static_cast<std::int32_t>(size_);
    const Index padded = ceil_div(columns_, kLineItems<T>) * kLineItems<T>;
    for (const Grid& grid : grids_) {
      std::int32_t* places = grid.places.at(row);
      T* shares = grid.shares.at(row);
      const T pieces = grid.pieces;
#pragma omp simd
      for (Index column = 0; column < padded; ++column) {
        const T position = (numbers[column] + 1) * (pieces / 2);
        // A NaN takes the first piece, and reaches the output through its share.
        const auto piece = static_cast<std::int32_t>(position > pieces - 1 ? pieces - 1
                                                     : position > 0        ? position
                                                                           : 0);
        places[column] = piece * size;
        shares[column] = (position > pieces ? pieces
                          : position < 0    ? 0
                                            : position) -
                         static_cast<T>(piece);
      }
    }
    for (const Grid& grid : grids_) {
      const bool adds = &grid != grids_.data();
      const auto interpolate = [&](const T* low, const T* high, T share, Index at, auto count) {
        const auto value = read(low, count).values * (1 - share) + read(high, count).values * share;
        ShortVector{adds ? read(to + at, count).values + value : value}.write(to + at, count);
      };
      for_each_short_vector(grid, row, {0, columns_}, grid.points, interpolate);
    }
  }

  void differentiate(Index row, T* to) override {
    const T* gradient = this->embedded_gradient().at(row);
    for (Index column = 0; to != nullptr && column < columns_; ++column, gradient += size_) {
      T total = 0;
      for (Index i = 0; i < size_; ++i) total += gradient[i] * slope_of(row, column, i);
      to[column] += total;
    }
  }

  T tangent_of(Index row, Index value, const T* changes) const override {
    return slope_of(row, value / size_, value % size_) * changes[value / size_];
  }

  // Returns the derivative of a column's embedded value number i by that column.
  [[nodiscard]] T slope_of(Index row, Index column, Index i) const {
    T slope = 0;
    for (const Grid& grid : grids_) {
      const T* low = grid.points.at(column, *grid.places.at(row, column) + i);
      slope += (low[size_] - low[0]) * (grid.pieces / 2);
    }
    return std::abs(this->source(row, column)) < 1 ? slope : 0;
  }

  Index columns_;
  Index size_;
  std::vector<Grid> grids_;
};

}  // namespace

constinit const StageKind kinds::kGridEmbedding =
    StageKind::of<GridEmbedding>("grid_embedding", StageKind::Sparse::kKeepsSparse);

}  // namespace fusemlp
