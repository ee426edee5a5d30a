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
      for (Index row = 0; row < rows; ++row) {
        const T* gradient = this->made_gradient(row);
        for_each_piece(grid, row, mine, sums, [&](T* low, T* high, T share, Index at, auto count) {
          Piece terms = Piece::read(gradient + at, count);
          const Piece upper = terms.times(share);
          Piece::read(low, count).plus(terms.plus(upper.times(-1))).write(low, count);
          Piece::read(high, count).plus(upper).write(high, count);
        });
      }
      updater.of(tensor).epilogue()({sums.from(mine.begin, 0), mine, {0, tensor.columns}});
    }
  }

  [[nodiscard]] Index cycles() const override {
    return machine::kPlainVector * columns_ * std::ssize(grids_) * ceil_div(size_, kPiece);
  }

 private:
  struct Grid {
    Matrix<T> points;
    T pieces = 0;
    Buffer<std::int32_t> places;  // in a row of `points`, of the point below each number
    Buffer<T> shares;             // of the way to the next point
    Buffer<T> sums;
  };

  // A few of a point's values. Points are too short to fill a vector.
  static constexpr int kPiece = 4;
  struct Piece {
    using Values [[gnu::vector_size(kPiece * sizeof(T))]] = T;
    Values values;

    static Piece read(const T* from, int count) {
      Piece piece{};
      std::memcpy(&piece.values, from, count * sizeof(T));
      return piece;
    }
    void write(T* to, int count) const { std::memcpy(to, &values, count * sizeof(T)); }
    [[nodiscard]] Piece plus(const Piece& other) const { return {values + other.values}; }
    [[nodiscard]] Piece times(T factor) const { return {values * factor}; }
  };

  template <class Body>
  [[gnu::always_inline, gnu::flatten]] void for_each_piece(const Grid& grid, Index row,
                                                           Range columns, Matrix<T> points,
                                                           const Body& body) const {
    const std::int32_t* places = grid.places.at(row);
    const T* shares = grid.shares.at(row);
    const Index size = size_;
    for (Index i = 0; i < size; i += kPiece) {
      with_constant<kPiece>(size - i, [&](auto count) {
        for (Index column = columns.begin; column < columns.end; ++column) {
          T* low = points.at(column, places[column] + i);
          body(low, low + size, shares[column], column * size + i, count);
        }
      });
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
        const T way = (numbers[column] + 1) * (pieces / 2);
        // A NaN takes the first piece, and goes on in the share.
        const auto piece = static_cast<std::int32_t>(way > pieces - 1 ? pieces - 1
                                                     : way > 0        ? way
                                                                      : 0);
        places[column] = piece * size;
        shares[column] = (way > pieces ? pieces : way < 0 ? 0 : way) - static_cast<T>(piece);
      }
    }
    for (const Grid& grid : grids_) {
      const bool adds = &grid != grids_.data();
      for_each_piece(
          grid, row, {0, columns_}, grid.points,
          [&](const T* low, const T* high, T share, Index at, auto count) {
            const Piece value = Piece::read(low, count)
                                    .times(1 - share)
                                    .plus(Piece::read(high, count).times(share));
            (adds ? Piece::read(to + at, count).plus(value) : value).write(to + at, count);
          });
    }
  }

  void differentiate(Index row, T* to) override {
    const T* gradient = this->made_gradient(row);
    for (Index column = 0; to != nullptr && column < columns_; ++column, gradient += size_) {
      T total = 0;
      for (Index i = 0; i < size_; ++i) total += gradient[i] * slope_of(row, column, i);
      to[column] += total;
    }
  }

  T change_of(Index row, Index value, const T* changes) const override {
    return slope_of(row, value / size_, value % size_) * changes[value / size_];
  }

  // Of a column's value number i.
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
