// Stages that turn some columns of a table into learned vectors, and pass the others on.
#include "base/sums.hpp"
#include "kernels/activations.hpp"
#include "layers/kinds.hpp"

namespace fusemlp {
namespace {

// The output is the input's first `kept` columns, and then what the stage makes from the columns
// that it reads. A sparse batch stays sparse, and the stage sees dense copies of those two parts.
template <class T>
class Embedding : public Stage<T> {
 public:
  void forward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) final {
    for (Index row = slice.rows.begin; row < slice.rows.end; ++row) {
      if (!in_.is_sparse) {
        std::copy_n(in_.value.at(row), kept_, out_.value.at(row));
        embed(row, made_.at(row));
        continue;
      }
      const SparseRow<T>& entries = in_.sparse.rows[row];
      const Index kept = entries.first_from(kept_);
      entries.scatter(read_, source_.at(row));
      embed(row, std::copy_n(entries.values, kept, out_.sparse.follow(in_.sparse, row)));
      std::int32_t* columns = out_.sparse.columns.data + out_.sparse.places[row];
      std::copy_n(entries.columns, kept, columns);
      for (Index i = 0; i < made(); ++i) columns[kept + i] = static_cast<std::int32_t>(kept_ + i);
      out_.sparse.rows[row].columns = columns;
      out_.sparse.rows[row].count = kept + made();
    }
  }

  void backward(const Pass& /*pass*/, const Slice& slice, Workspace<T>& /*workspace*/) final {
    for (Index row = slice.rows.begin; row < slice.rows.end; ++row) {
      if (in_.is_sparse) {
        backward_to_entries(row);
      } else if (in_.has_gradient) {
        T* to = in_.gradient.at(row);
        std::fill(std::copy_n(out_.gradient.at(row), kept_, to), to + in_.gradient.stride, T{0});
        differentiate(row, read_.end > in_.first_with_gradient ? to + read_.begin : nullptr);
      } else {
        differentiate(row, nullptr);
      }
    }
  }

  void tangent(const Pass& /*pass*/, Range rows, Workspace<T>& /*workspace*/) final {
    for (Index row = rows.begin; row < rows.end; ++row) {
      T* to = std::copy_n(in_.gradient.at(row), kept_, out_.gradient.at(row));
      for (Index i = 0; i < made(); ++i)
        to[i] = change_of(row, i, in_.gradient.at(row, read_.begin));
    }
  }

 protected:
  using Stage<T>::in_;
  using Stage<T>::out_;

  Embedding(const StageContext<T>& context, Range read, Index kept)
      : Stage<T>(context),
        read_(read),
        kept_(kept),
        copies_(in_.is_sparse ? context.rows : 0, 2 * read.size() + made()),
        source_(in_.is_sparse ? copies_ : in_.value.from(0, read.begin)),
        made_(out_.value.from(0, kept)),
        made_gradient_(in_.is_sparse ? copies_.from(0, 2 * read.size())
                                     : out_.gradient.from(0, kept)) {
    out_.sparse.added = in_.sparse.added + made();
    out_.first_with_gradient = in_.has_gradient ? std::min(in_.first_with_gradient, kept) : kept;
  }

  // Writes what it makes of the row.
  virtual void embed(Index row, T* to) = 0;
  // Adds the gradient by the columns that it reads to `to`, unless that is null.
  virtual void differentiate(Index /*row*/, T* /*to*/) {}
  // The change of one value that it makes, for these changes of the columns that it reads.
  virtual T change_of(Index /*row*/, Index /*value*/, const T* /*changes*/) const { return 0; }

  [[nodiscard]] T source(Index row, Index column) const { return *source_.at(row, column); }
  [[nodiscard]] const T* source_row(Index row) const { return source_.at(row); }
  [[nodiscard]] const T* made_gradient(Index row) const { return made_gradient_.at(row); }

 private:
  [[nodiscard]] Index made() const { return out_.width - kept_; }

  void backward_to_entries(Index row) {
    const SparseRow<T>& entries = in_.sparse.rows[row];
    const Index kept = entries.first_from(kept_);
    const T* gradients = out_.sparse.gradients_of(row);
    std::copy_n(gradients + kept, made(), made_gradient_.at(row));
    T* by_source = copies_.at(row, read_.size());
    std::fill_n(by_source, read_.size(), T{0});
    differentiate(row, by_source);
    for (Index i = 0; in_.has_gradient && i < entries.count; ++i) {
      const Index column = entries.columns[i] - read_.begin;
      const T added = column >= 0 && column < read_.size() ? by_source[column] : 0;
      in_.sparse.gradients_of(row)[i] = (i < kept ? gradients[i] : 0) + added;
    }
  }

  Range read_;
  Index kept_;
  Buffer<T> copies_;  // for a sparse row: what is read, its gradient, and that of what is made
  Matrix<T> source_;
  Matrix<T> made_;
  Matrix<T> made_gradient_;
};

// Replaces the last columns, which hold category codes, by learned vectors. Any other value than a
// code gives zeros. Tensors: a table for each of those columns, with a row for each code.
template <class T>
class CategoryEmbedding : public Embedding<T> {
  using Stage<T>::spec_;

 public:
  explicit CategoryEmbedding(const StageContext<T>& context)
      : CategoryEmbedding(context, context.in.width - std::ssize(context.spec.tensors)) {}

  void update(Index rows, const Updater<T>& updater, Rank rank, Partition /*partition*/,
              Workspace<T>& /*workspace*/) override {
    const Range mine = rank.part_of({0, std::ssize(tables_)});
    for (Index which = mine.begin; which < mine.end; ++which) {
      const Table& table = tables_[which];
      const Tensor& tensor = spec_.tensors[which];
      if (tensor.is_frozen) continue;
      std::fill(table.sums.data, table.sums.at(tensor.rows), T{0});
      for (Index row = 0; row < rows; ++row) {
        const Index code = code_at(row, which);
        for (Index i = 0; code >= 0 && i < tensor.columns; i += kLanes<T>) {
          const Vec<T> term = load(this->made_gradient(row) + table.place + i);
          T* sum = table.sums.at(code, i);
          store(sum, load(sum) + first_lanes(term, tensor.columns - i));
        }
      }
      updater.of(tensor).epilogue()({table.sums, {0, tensor.rows}, {0, tensor.columns}});
    }
  }

  [[nodiscard]] Index cycles() const override { return machine::kLookUp * std::ssize(tables_); }

 private:
  struct Table {
    Matrix<T> vectors;
    Index place = 0;  // among the values that are made
    Buffer<T> sums;
  };

  CategoryEmbedding(const StageContext<T>& context, Index kept)
      : Embedding<T>(context, {kept, context.in.width}, kept), tables_(spec_.tensors.size()) {
    Index place = 0;
    for (std::size_t which = 0; which < tables_.size(); ++which) {
      const Tensor& tensor = spec_.tensors[which];
      const bool learns = context.out.has_gradient && !tensor.is_frozen;
      tables_[which] = {context.tensor(which), place,
                        Buffer<T>(learns ? tensor.rows : 0, tensor.columns)};
      place += tensor.columns;
    }
  }

  void embed(Index row, T* to) override {
    for (Index which = 0; which < std::ssize(tables_); ++which) {
      const Index code = code_at(row, which);
      for (Index i = 0; i < spec_.tensors[which].columns; ++i) {
        *to++ = code < 0 ? 0 : *tables_[which].vectors.at(code, i);
      }
    }
  }

  // -1 for a value that is not a code.
  [[nodiscard]] Index code_at(Index row, Index which) const {
    const T value = this->source(row, which);
    const bool known = value >= 0 && value < static_cast<T>(spec_.tensors[which].rows);
    return known && value == std::floor(value) ? static_cast<Index>(value) : -1;
  }

  std::vector<Table> tables_;
};

// For each of the first columns x, appends a learned linear map of the features f(a x + b), where f
// is the stage's activation. Tensors: a and b, with a row for each column; the maps, with a row for
// each appended value.
template <class T>
class NumberEmbedding : public Embedding<T> {
  using Stage<T>::spec_;

 public:
  explicit NumberEmbedding(const StageContext<T>& context)
      : Embedding<T>(context, {0, context.spec.tensors.at(0).rows}, context.in.width),
        columns_(spec_.tensors[0].rows),
        size_(spec_.tensors.at(2).rows / columns_),
        span_(vectors_for<T>(spec_.tensors[0].columns) * kLanes<T>),
        needs_slopes_(context.in.has_gradient || !spec_.tensors[0].is_frozen ||
                      !spec_.tensors[1].is_frozen),
        learns_(spec_.learns()),
        rates_(context.tensor(0)),
        offsets_(context.tensor(1)),
        maps_(context.tensor(2)),
        values_(context.rows, columns_ * span_),
        slopes_(context.rows, columns_ * span_) {
    if (spec_.activation == Sin::name) {
      expand_ = &NumberEmbedding::expand<Sin>;
    } else if (spec_.activation != HardTanh::name) {
      refuse_name(spec_.activation);
    }
  }

  void update(Index rows, const Updater<T>& updater, Rank rank, Partition /*partition*/,
              Workspace<T>& /*workspace*/) override {
    const std::vector<Tensor>& tensors = spec_.tensors;
    const std::array targets{updater.of(tensors[0]), updater.of(tensors[1]),
                             updater.of(tensors[2])};
    const Range mine = rank.part_of({0, columns_});
    for (Index column = mine.begin; column < mine.end; ++column) {
      for (Index k = 0; k < span_; k += kLanes<T>) {
        // Applies the sum over the rows of factor(row) times a vector of `terms`.
        const auto apply = [&](int tensor, Index place, Matrix<T> terms, const auto& factor) {
          if (tensors[tensor].is_frozen) return;
          std::array<T, kLanes<T>> sums;
          store(sums.data(), sum_terms<Vec<T>>(rows, [&](Index row) {
                  return load(terms.at(row, column * span_ + k)) * factor(row);
                }));
          targets[tensor].epilogue()({{sums.data(), 0}, {place, place + 1}, {k, k + 1}});
        };
        apply(0, column, slopes_, [&](Index row) { return this->source(row, column); });
        apply(1, column, slopes_, [](Index /*row*/) { return T{1}; });
        for (Index map = column * size_; map < (column + 1) * size_; ++map) {
          apply(2, map, values_, [&](Index row) { return this->made_gradient(row)[map]; });
        }
      }
    }
  }

  [[nodiscard]] Index cycles() const override {
    return columns_ * (machine::kSmoothVector * span_ / kLanes<T> + machine::kPlainVector * size_);
  }

 private:
  void embed(Index row, T* to) override {
    (this->*expand_)(row);
    for (Index column = 0, map = 0; column < columns_; ++column) {
      const T* values = values_.at(row, column * span_);
      for (Index i = 0; i < size_; ++i, ++map) {
        Vec<T> sum(0);
        for (Index k = 0; k < span_; k += kLanes<T>) {
          sum = fma(load(values + k), load(maps_.at(map, k)), sum);
        }
        to[map] = reduce_add(sum);
      }
    }
  }

  // If it learns, it also turns the slopes into gradients with respect to a x + b.
  void differentiate(Index row, T* to) override {
    const T* gradient = this->made_gradient(row);
    for (Index column = 0; needs_slopes_ && column < columns_; ++column) {
      Vec<T> by_input(0);
      for (Index k = 0; k < span_; k += kLanes<T>) {
        Vec<T> sum(0);
        for (Index map = column * size_; map < (column + 1) * size_; ++map) {
          sum = fma(Vec<T>(gradient[map]), load(maps_.at(map, k)), sum);
        }
        T* slope = slopes_.at(row, column * span_ + k);
        sum *= load(slope);
        if (learns_) store(slope, sum);
        by_input = fma(sum, load(rates_.at(column, k)), by_input);
      }
      if (to != nullptr) to[column] += reduce_add(by_input);
    }
  }

  T change_of(Index row, Index map, const T* changes) const override {
    const Index column = map / size_;
    Vec<T> sum(0);
    for (Index k = 0; k < span_; k += kLanes<T>) {
      const Vec<T> slope = load(slopes_.at(row, column * span_ + k)) * load(rates_.at(column, k));
      sum = fma(slope, load(maps_.at(map, k)), sum);
    }
    return reduce_add(sum) * changes[column];
  }

  // Both activations are zero at zero, so the padding stays zero.
  template <class Activation>
  [[gnu::flatten]] void expand(Index row) {
    for (Index column = 0; column < columns_; ++column) {
      const Vec<T> x(this->source(row, column));
      for (Index k = 0; k < span_; k += kLanes<T>) {
        const Vec<T> angle = fma(x, load(rates_.at(column, k)), load(offsets_.at(column, k)));
        const auto [value, slope] = Activation::apply(angle, Vec<T>(0));
        store(values_.at(row, column * span_ + k), value);
        store(slopes_.at(row, column * span_ + k), slope);
      }
    }
  }

  Index columns_;
  Index size_;
  Index span_;  // the features, padded to whole vectors
  bool needs_slopes_;
  bool learns_;
  Matrix<T> rates_;
  Matrix<T> offsets_;
  Matrix<T> maps_;
  Buffer<T> values_;
  Buffer<T> slopes_;
  void (NumberEmbedding::*expand_)(Index) = &NumberEmbedding::expand<HardTanh>;
};

// For each of the first columns x, appends a vector that is interpolated between the two nearest
// points of an even grid from -1 to 1, and summed over several grids. Tensors: one for each grid,
// with a row for each column, which holds the vectors of its points one after another.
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
      grids_[which] = {context.tensor(which), static_cast<T>(tensor.columns / size_ - 1),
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
constinit const StageKind kinds::kCategoryEmbedding =
    StageKind::of<CategoryEmbedding>("category_embedding", StageKind::Sparse::kKeepsSparse);
constinit const StageKind kinds::kNumberEmbedding =
    StageKind::of<NumberEmbedding>("number_embedding", StageKind::Sparse::kKeepsSparse);

}  // namespace fusemlp
