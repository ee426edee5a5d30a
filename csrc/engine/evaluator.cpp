// Runs a model without changing it. Rows go through the network in blocks, which the threads of a
// team share out.
#include <bit>
#include <mutex>

#include "base/platform.hpp"
#include "engine/batch.hpp"
#include "engine/derivatives.hpp"
#include "engine/interface.hpp"

namespace fusemlp {
namespace {

// Guards every evaluator's spare buffers. It is held across a fork, so that a child never inherits
// it locked.
std::mutex spare_mutex;
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): the handlers run later
[[maybe_unused]] const int kSpareForkHandlers = platform::on_fork(
    []() noexcept { spare_mutex.lock(); }, []() noexcept { spare_mutex.unlock(); },
    []() noexcept { spare_mutex.unlock(); });

// The Evaluator for a model whose parameters have the type T.
template <class T>
class TypedEvaluator : public Evaluator {
 public:
  TypedEvaluator(Model& model, const CostSpec& cost, Quantity quantity, std::vector<Index> nodes)
      : Evaluator(model, quantity >= Quantity::kCosts ? cost.target_width : 0),
        spec_(differentiated(model.spec, cost.derivatives)),
        weight_bytes_(spec_.bytes() + spec_.quantized_bytes()),
        quantity_(quantity),
        is_jacobian_(quantity == Quantity::kJacobianByInputs ||
                     quantity == Quantity::kJacobianByOutputs),
        differentiates_(is_jacobian_ || quantity == Quantity::kInputGradients),
        cost_(quantity == Quantity::kNodes || is_jacobian_ ? CostSpec{} : cost),
        nodes_(std::move(nodes)) {
    if (quantity == Quantity::kNodes) {
      if (nodes_.empty()) nodes_ = {std::ssize(spec_.stages)};
      for (const Index node : nodes_) widths.push_back(spec_.stages.at(node - 1).width);
      spec_.stages.resize(std::max(nodes_.at(0), std::ranges::max(nodes_)));
    } else if (is_jacobian_) {
      widths = {spec_.outputs(), spec_.outputs() * spec_.inputs};
    } else {
      widths = {quantity == Quantity::kCosts           ? 1
                : quantity == Quantity::kProbabilities ? spec_.outputs()
                                                       : spec_.inputs};
    }
    const bool lacks_link =
        quantity == Quantity::kProbabilities && !Head<T>(cost, spec_.outputs(), 1).has_link();
    if (lacks_link || (quantity == Quantity::kCosts && cost.is_external())) {
      throw std::invalid_argument("This output has no such quantity.");
    }
    Index widest = spec_.inputs;
    for (StageSpec& stage : spec_.stages) {
      widest = std::max(widest, stage.width);
      for (Tensor& tensor : stage.tensors) tensor.is_frozen = true;
    }
    // A block's rows share each pass over the weights, but should stay in L2 between stages.
    const Index rows =
        ceil_div(std::clamp<Index>(machine::kL2Share / kBytes<T> / widest / 48, 2, 4) * 48,
                 spec_.taylor.size());
    const std::size_t sparse_nodes = differentiates_ ? 0 : count_sparse_nodes(spec_);
    dense_ = {0, std::min(rows, rows_within_budget(spec_, 0))};
    sparse_ = {sparse_nodes, std::min(rows, rows_within_budget(spec_, sparse_nodes))};
  }

  bool run(const Source& inputs, const Source& targets, std::span<void* const> results) override {
    const Index rows = inputs.rows;
    const Request request = request_for(inputs, targets, results);
    const Index block_rows = request.layout.block_rows;
    const PooledBuffers first(*this, request);
    const bool is_large = weight_bytes_ > machine::kBeyondL2;
    const Index fetching = is_large ? weight_bytes_ / kCacheLine * machine::kFarLine : 0;
    const Threads threads = model.threads;
    const Index team = threads.for_work((rows + 2) * first.buffers->row_cycles + fetching,
                                        machine::kCallCyclesPerThread);
    std::vector<PooledBuffers> others;
    others.reserve(team - 1);
    for (Index index = 1; index < team; ++index) others.emplace_back(*this, request);
    // With few rows and many weights, the team shares one block, and each thread reads a part of
    // the weights.
    const bool shares_block = team > 1 && !differentiates_ && rows <= block_rows && is_large;
    const Plan plan = shares_block ? first.buffers->batch.network.plan(rows, team, 1) : Plan{};
    const Index size = std::min(block_rows, ceil_div(rows, team));
    std::atomic<bool> finite = true;
    std::atomic<Index> next = 0;
    run_team(team, threads, [&](Worker& worker) {
      BlockBuffers& own = *(worker.index == 0 ? first : others[worker.index - 1]).buffers;
      if (shares_block && worker.size == team) {
        if (!run_block(*first.buffers, own.scratch, request, {0, rows}, plan, worker))
          finite = false;
        return;
      }
      // Each thread starts with the block of its own number, so a repeated call finds warm caches.
      Worker alone;
      for (Index block = worker.index; block * size < rows;
           block = team == 1 ? block + 1 : worker.size + next++) {
        if (!run_block(own, own.scratch, request, Range{0, rows}.block(block * size, size), {},
                       alone)) {
          finite = false;
        }
      }
    });
    return finite;
  }

  bool run_alone(const Source& inputs, std::span<void* const> results) override {
    const Source no_targets;
    const Request request = request_for(inputs, no_targets, results);
    const PooledBuffers own(*this, request);
    Worker alone;
    bool finite = true;
    for (Index first = 0; first < inputs.rows; first += request.layout.block_rows) {
      const Range block = Range{0, inputs.rows}.block(first, request.layout.block_rows);
      if (!run_block(*own.buffers, own.buffers->scratch, request, block, {}, alone)) finite = false;
    }
    return finite;
  }

  [[nodiscard]] Index row_cycles() const override { return BlockBuffers(*this, 1, 0).row_cycles; }

 private:
  // Says how many nodes of a block stay sparse, and how many rows it has at most.
  struct BlockLayout {
    std::size_t sparse_nodes;
    Index block_rows;
  };

  struct Request {
    const Source& inputs;
    const Source& targets;
    std::span<void* const> results;
    BlockLayout layout;
    bool skips_zeros;
  };

  // The buffers for one block of rows, and one thread's scratch.
  struct BlockBuffers {
    BlockBuffers(const TypedEvaluator& owner, Index rows, std::size_t sparse_nodes)
        : rows(rows),
          sparse_nodes(sparse_nodes),
          batch(owner.spec_, rows, owner.target_width, owner.differentiates_, sparse_nodes),
          scratch(batch.network, owner.cost_, owner.spec_.outputs(), kHeadRows),
          results(owner.quantity_ == Quantity::kNodes ? 0 : rows, owner.spec_.outputs()),
          row_cycles(
              batch.network.row_cycles() *
              (owner.is_jacobian_ ? std::min(owner.spec_.inputs, owner.spec_.outputs()) + 1 : 1)) {}

    // The cost's kernel is always chosen for this many rows, so a result does not depend on the
    // batch.
    static constexpr Index kHeadRows = 4;
    Index rows;
    std::size_t sparse_nodes;
    Batch<T> batch;
    ThreadScratch<T> scratch;
    Buffer<T> results;
    Index row_cycles;
    std::unique_ptr<BlockBuffers> next_spare;
  };

  // Takes spare buffers from the evaluator, or makes new ones, and gives them back at the end of
  // its scope.
  struct PooledBuffers {
    PooledBuffers(TypedEvaluator& owner, const Request& request) : owner(owner) {
      const auto [sparse_nodes, block_rows] = request.layout;
      const Index rows =
          std::min(static_cast<Index>(std::bit_ceil<std::size_t>(request.inputs.rows)), block_rows);
      {
        const std::lock_guard lock(spare_mutex);
        buffers = std::move(owner.spare_);
        if (buffers) owner.spare_ = std::move(buffers->next_spare);
      }
      if (!buffers || buffers->rows < rows || buffers->sparse_nodes != sparse_nodes) {
        buffers.reset();
        buffers = std::make_unique<BlockBuffers>(owner, rows, sparse_nodes);
      }
      buffers->batch.network.reserve(request.inputs);
      buffers->scratch.workspace.dense.skips_zeros = request.skips_zeros;
    }
    PooledBuffers(PooledBuffers&&) noexcept = default;
    ~PooledBuffers() {
      if (!buffers) return;
      const std::lock_guard lock(spare_mutex);
      buffers->next_spare = std::move(owner.spare_);
      owner.spare_ = std::move(buffers);
    }

    TypedEvaluator& owner;
    std::unique_ptr<BlockBuffers> buffers;
  };

  Request request_for(const Source& inputs, const Source& targets, std::span<void* const> results) {
    const Index work = inputs.is_sparse() ? inputs.most_entries(inputs.rows) * machine::kLookUp
                                          : inputs.rows * spec_.bytes() / kCacheLine;
    const bool skips_zeros = may_skip_zeros(work, inputs.is_sparse());
    const BlockLayout layout = inputs.is_sparse() && skips_zeros ? sparse_ : dense_;
    return {inputs, targets, results, layout, skips_zeros};
  }

  // Zeros are skipped only if the weights are finite. While the user holds a view of them, that
  // takes a new scan. If a scan is long beside the call's `cycles`, a dense call does without
  // skipping, and a sparse one, which has no cheap alternative, relies on the last scan.
  bool may_skip_zeros(Index cycles, bool is_sparse) {
    const Index scan_cycles = model.spec.bytes() / kCacheLine * machine::kFarLine;
    const bool scan_is_cheap =
        scan_cycles < (is_sparse ? cycles + machine::kCyclesBetweenClocks : cycles / 2);
    return (scan_is_cheap || is_sparse || !model.has_views()) &&
           model.has_finite_weights(scan_is_cheap ? 0 : PTRDIFF_MAX);
  }

  bool run_block(BlockBuffers& buffers, ThreadScratch<T>& scratch, const Request& request,
                 Range block, const Plan& plan, Worker& worker) const {
    Network<T>& network = buffers.batch.network;
    const Pass pass{.rows = block.size(), .rows_are_independent = true};
    const Range rows = worker.part_of({0, pass.rows});
    const Selection selection{nullptr, block.begin};
    const bool finite =
        network.forward(request.inputs, selection, pass, rows, plan, worker, scratch.workspace);
    if (quantity_ == Quantity::kNodes) {
      for (std::size_t i = 0; i < nodes_.size(); ++i) {
        copy_node(network.node(nodes_[i]), rows, request.results[i], block.begin);
      }
      return finite;
    }
    const Node<T>& output = network.output();
    if (is_jacobian_) {
      copy_out<T>(output.value, rows, output.width, request.results[0], block.begin);
      fill_jacobian(network, pass, static_cast<T*>(request.results[1]) + block.begin * widths[1],
                    worker, scratch.workspace);
      return finite;
    }
    const HeadBatch<T> batch =
        buffers.batch.for_head(output.has_gradient ? output.gradient : buffers.results, 1);
    Matrix<T> found = batch.results;
    if (quantity_ == Quantity::kProbabilities) {
      scratch.head.link(batch, rows);
    } else if (cost_.is_external()) {
      gather<T>(request.targets, selection, rows, output.gradient);
    } else {
      gather<T>(request.targets, selection, rows, batch.targets);
      scratch.head.cost(batch, rows);
      found = {batch.costs, 1};
    }
    if (quantity_ == Quantity::kInputGradients) {
      network.backward(pass, rows, {}, worker, scratch.workspace);
      found = network.input().gradient;
    }
    copy_out(found, rows, widths[0], request.results[0], block.begin);
    return finite;
  }

  // Fills the Jacobian after one forward pass, with a tangent pass for each input or a backward
  // pass for each output.
  void fill_jacobian(Network<T>& network, const Pass& pass, T* to, Worker& worker,
                     Workspace<T>& workspace) const {
    const bool by_inputs = quantity_ == Quantity::kJacobianByInputs;
    const Node<T>& from = by_inputs ? network.input() : network.output();
    const Node<T>& into = by_inputs ? network.output() : network.input();
    const Range rows{0, pass.rows};
    std::fill(from.gradient.data, from.gradient.at(pass.rows), T{0});
    for (Index unit = 0; unit < from.width; ++unit) {
      for (Index row = 0; row < pass.rows; ++row) *from.gradient.at(row, unit) = 1;
      by_inputs ? network.tangent(pass, rows, workspace)
                : network.backward(pass, rows, {}, worker, workspace);
      for (Index row = 0; row < pass.rows; ++row) {
        *from.gradient.at(row, unit) = 0;
        std::copy_n(into.gradient.at(row), into.width, to + (row * from.width + unit) * into.width);
      }
    }
  }

  static void copy_node(const Node<T>& node, Range rows, void* to, Index first) {
    if (!node.is_sparse) return copy_out<T>(node.value, rows, node.width, to, first);
    for (Index row = rows.begin; row < rows.end; ++row) {
      node.sparse.rows[row].scatter({0, node.width},
                                    static_cast<T*>(to) + (first + row) * node.width);
    }
  }

  ModelSpec spec_;
  Index weight_bytes_;
  Quantity quantity_;
  bool is_jacobian_;
  bool differentiates_;
  CostSpec cost_;
  std::vector<Index> nodes_;
  BlockLayout dense_{};
  BlockLayout sparse_{};
  std::unique_ptr<BlockBuffers> spare_;
};

}  // namespace

std::unique_ptr<Evaluator> Evaluator::make(Model& model, const CostSpec& cost, Quantity quantity,
                                           std::vector<Index> nodes) {
  if (model.spec.is_double)
    return std::make_unique<TypedEvaluator<double>>(model, cost, quantity, std::move(nodes));
  return std::make_unique<TypedEvaluator<float>>(model, cost, quantity, std::move(nodes));
}

}  // namespace fusemlp
