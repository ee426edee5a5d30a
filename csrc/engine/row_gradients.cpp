// Each thread takes blocks of rows forwards and backwards through a network of its own.
#include "engine/row_gradients.hpp"

#include "engine/derivatives.hpp"
#include "engine/network.hpp"

namespace fusemlp {
namespace {

template <class T>
class TypedRowGradients : public RowGradients {
 public:
  TypedRowGradients(Model& model, const DerivativeSpec& derivatives,
                    const std::vector<Index>& frozen)
      : RowGradients(model), spec_(model.spec), places_(spec_.tensors) {
    for (StageSpec& stage : spec_.stages) {
      for (Tensor& tensor : stage.tensors) {
        tensor.is_frozen = tensor.is_statistic || std::ranges::binary_search(frozen, tensor.number);
        places_[tensor.number] = parameters;
        if (!tensor.is_frozen) parameters += tensor.rows * tensor.columns;
      }
    }
    if (derivatives.inputs.empty() || parameters == 0)
      throw std::invalid_argument("Row gradients need an output and a parameter.");
    spec_ = differentiated(std::move(spec_), derivatives);
    outputs = spec_.outputs();
  }

  bool run(const Source& inputs, const Source& output_gradients, Index points,
           Matrix<void> result) override {
    const Index size = points * ceil_div(kRowsInBlock, points * spec_.taylor.size());
    if (size != block_points_) blocks_.clear();
    block_points_ = size;
    grow(1);
    const Threads threads = model.threads;
    const Index team = threads.for_work(3 * inputs.rows * blocks_[0].network.row_cycles(),
                                        machine::kCallCyclesPerThread);
    grow(team);
    std::atomic<bool> finite = true;
    run_team(team, threads, [&](Worker& worker) {
      auto& [network, workspace] = blocks_[worker.index];
      const Range own = worker.part_of({0, inputs.rows}, points);
      Worker alone;
      for (Index first = own.begin; first < own.end; first += size) {
        const Pass pass{.rows = own.block(first, size).size(), .rows_are_independent = true};
        const Range rows{0, pass.rows};
        if (!network.forward(inputs, {nullptr, first}, pass, rows, {}, alone, workspace))
          finite = false;
        gather<T>(output_gradients, {nullptr, first}, rows, network.output().gradient);
        network.backward(pass, rows, {}, alone, workspace);
        for (Index row = 0; row < pass.rows; row += points) {
          T* to = static_cast<T*>(result.data) + (first + row) / points * result.stride;
          network.pack_gradient({row, row + points}, {to, places_.data()});
        }
      }
    });
    return finite;
  }

 private:
  // So many rows fill eight of the tallest tiles, and keep a small network's nodes in L2.
  static constexpr Index kRowsInBlock = 64;

  struct BlockBuffers {
    BlockBuffers(const ModelSpec& spec, Index points)
        : network(spec, points, false, 0), workspace(network.make_workspace()) {
      workspace.dense.skips_zeros = false;
    }
    Network<T> network;
    Workspace<T> workspace;
  };

  void grow(Index team) {
    while (std::ssize(blocks_) < team) blocks_.emplace_back(spec_, block_points_);
  }

  ModelSpec spec_;
  std::vector<Index> places_;
  Index block_points_ = 0;
  std::deque<BlockBuffers> blocks_;
};

}  // namespace

std::unique_ptr<RowGradients> RowGradients::make(Model& model, const DerivativeSpec& derivatives,
                                                 const std::vector<Index>& frozen) {
  if (model.spec.is_double)
    return std::make_unique<TypedRowGradients<double>>(model, derivatives, frozen);
  return std::make_unique<TypedRowGradients<float>>(model, derivatives, frozen);
}

}  // namespace fusemlp
