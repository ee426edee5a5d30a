// Replaces the last columns, which hold category codes, by learned vectors. Any other value than a
// code gives zeros. Tensors: a table for each of those columns, with a row for each code.
#include "layers/embedding.hpp"
#include "layers/kinds.hpp"

namespace fusemlp {
namespace {

template <class T>
class CategoryEmbedding : public Embedding<T> {
  using Stage<T>::spec_;

 public:
  explicit CategoryEmbedding(const StageContext<T>& context)
      : CategoryEmbedding(context, context.in.width - std::ssize(context.spec.tensors)) {}

  void update(Index rows, const Updater<T>& updater, Rank rank, Partition /*partition*/,
              Workspace<T>& workspace) override {
    const Range mine = rank.part_of({0, std::ssize(tables_)});
    for (Index which = 0; which < std::ssize(tables_); ++which) {
      const Table& table = tables_[which];
      const Tensor& tensor = spec_.tensors[which];
      if (tensor.updates_sparsely) {
        const InputShare share(tensor, rank);
        for (Index row = 0; row < rows; ++row) {
          const Index code = code_at(row, which);
          workspace.terms.add_if(code >= 0 && share.has(code), code, row, 1);
        }
        update_sparsely<T>(tensor, workspace.terms, this->embedded_gradient().from(0, table.place),
                           updater);
      }
      if (tensor.updates_sparsely || tensor.is_frozen || which < mine.begin || which >= mine.end)
        continue;
      std::fill(table.sums.data, table.sums.at(tensor.rows), T{0});
      for (Index row = 0; row < rows; ++row) {
        const Index code = code_at(row, which);
        for (Index i = 0; code >= 0 && i < tensor.columns; i += kLanes<T>) {
          const Vec<T> term = load(this->embedded_gradient().at(row) + table.place + i);
          T* sum = table.sums.at(code, i);
          store(sum, load(sum) + first_lanes(term, tensor.columns - i));
        }
      }
      updater.for_tensor(tensor).epilogue()({table.sums, {0, tensor.rows}, {0, tensor.columns}});
    }
  }

  void pack_gradient(Range rows, const PackedGradient<T>& packed) const override {
    for (Index which = 0; which < std::ssize(tables_); ++which) {
      const Tensor& tensor = spec_.tensors[which];
      if (tensor.is_frozen) continue;
      const Matrix<T> to = packed.cleared(tensor);
      for (Index row = rows.begin; row < rows.end; ++row) {
        const Index code = code_at(row, which);
        for (Index i = 0; code >= 0 && i < tensor.columns; ++i)
          *to.at(code, i) += *this->embedded_gradient().at(row, tables_[which].place + i);
      }
    }
  }

  [[nodiscard]] Index cycles() const override { return machine::kLookUp * std::ssize(tables_); }

 private:
  struct Table {
    Matrix<T> vectors;
    // The table's vector starts here among the embedded values.
    Index place = 0;
    Buffer<T> sums;
  };

  CategoryEmbedding(const StageContext<T>& context, Index kept)
      : Embedding<T>(context, {kept, context.in.width}, kept), tables_(spec_.tensors.size()) {
    Index place = 0;
    for (std::size_t which = 0; which < tables_.size(); ++which) {
      const Tensor& tensor = spec_.tensors[which];
      const bool learns = context.out.has_gradient && !tensor.is_frozen && !tensor.updates_sparsely;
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

  // Returns a row's code for one table, or -1 if it holds no code, as a derivative never does.
  [[nodiscard]] Index code_at(Index row, Index which) const {
    if (row != this->value_row(row)) return -1;
    const T value = this->source(row, which);
    const bool known = value >= 0 && value < static_cast<T>(spec_.tensors[which].rows);
    return known && value == std::floor(value) ? static_cast<Index>(value) : -1;
  }

  std::vector<Table> tables_;
};

}  // namespace

constinit const StageKind kinds::kCategoryEmbedding =
    StageKind::of<CategoryEmbedding>("category_embedding", StageKind::Sparse::kKeepsSparse);

}  // namespace fusemlp
