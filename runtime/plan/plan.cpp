#include "runtime/plan/plan.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DefaultDtype.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "compiler/codegen/target.h"
#include "compiler/decompose/functionalize.h"
#include "compiler/ir/text.h"
#include "compiler/passes/passes.h"
#include "runtime/plan/delivery.h"
#include "runtime/plan/folds.h"

namespace kiln::runtime {
namespace {

/// Puts the default generator back as it was, unless the run is kept.
class GeneratorRollback {
 public:
  explicit GeneratorRollback(bool is_needed) {
    if (!is_needed) return;
    generator_ = at::detail::getDefaultCPUGenerator();
    const std::scoped_lock lock(generator_.mutex());
    state_ = generator_.get_state();
  }
  ~GeneratorRollback() {
    if (!state_.defined()) return;
    const std::scoped_lock lock(generator_.mutex());
    generator_.set_state(state_);
  }
  GeneratorRollback(const GeneratorRollback&) = delete;
  GeneratorRollback& operator=(const GeneratorRollback&) = delete;

  void keep() { state_.reset(); }

 private:
  at::Generator generator_;
  at::Tensor state_;
};

OpCounts count_ops(const ir::Trace& trace, const std::vector<bool>& generated) {
  OpCounts counts;
  for (std::size_t i = 0; i < trace.nodes.size(); ++i) {
    const std::string& op = trace.nodes[i].op;
    ++(generated[i] ? counts.generated : counts.aten)[op.substr(0, op.find('.'))];
  }
  return counts;
}

/// Lowers the graphs, and compiles the kernels of them all together. The last is the one that every call runs.
std::vector<Executable> make_executables(std::span<const ir::Graph* const> graphs, const ir::Recording& recording,
                                         const std::vector<Anchor>& anchors, const ir::Target& target) {
  std::vector<lower::Program> programs;
  programs.reserve(graphs.size());
  std::vector<const lower::Kernel*> kernels;
  for (const ir::Graph* graph : graphs) {
    programs.push_back(lower::lower(*graph, target));
    for (const lower::Kernel& kernel : programs.back().kernels) kernels.push_back(&kernel);
  }
  if (ir::dumping()) ir::dump("fuse_and_reuse_buffers.program", lower::to_text(programs.back()));
  const std::vector<codegen::MachineCode> code = codegen::compile_kernels(kernels, target, at::get_num_threads());

  std::vector<Executable> executables;
  auto next = code.begin();
  for (lower::Program& program : programs) {
    const auto first = std::exchange(next, next + std::ssize(program.kernels));
    const bool is_fold = &program != &programs.back();
    executables.emplace_back(std::move(program), std::vector(first, next), recording, anchors, is_fold);
  }
  return executables;
}

}  // namespace

struct Plan::Parts {
  std::shared_ptr<PlanMemory> memory;
  Folds folds;
  Executable executable;
  Delivery delivery;
  OpCounts op_counts;
  bool is_random = false;
 std::vector<std::int64_t> symbols;
 std::vector<ir::Shape> input_strides;
};

Plan::Plan(const ir::Recording& recording, const PlanSettings& settings) {
  decompose::Settings source{codegen::host_target(), static_cast<ir::DType>(c10::get_default_dtype_as_scalartype()),
                             settings.winograd, std::vector<bool>(recording.storages.size())};
  const std::vector<Anchor> anchors = find_anchors(recording);
  for (std::size_t i = 0; i < anchors.size(); ++i) {
    source.foldable[i] =
        recording.storages[i].anchor >= 0 && !anchors[i].is_input && settings.foldable[anchors[i].position];
  }
  decompose::Functional functional = decompose::functionalize(recording, source);
  const passes::FoldedGraph optimized =
      passes::optimize(std::move(functional.graph), source.target, settings.without_pass);

  std::vector<const ir::Graph*> graphs;
  graphs.reserve(optimized.folds.size() + 1);
  for (const ir::Graph& fold : optimized.folds) graphs.push_back(&fold);
  graphs.push_back(&optimized.main);
  std::vector<Executable> executables = make_executables(graphs, recording, anchors, source.target);

  Folds folds(settings.memory, settings.frozen_weights);
  for (std::size_t i = 0; i < optimized.folds.size(); ++i)
    folds.add(optimized.folds[i], std::move(executables[i]), anchors);
  std::vector<ir::Shape> input_strides;
 for (const ir::ValueId id : recording.trace.inputs) input_strides.push_back(recording.values[id].layout.strides);
 parts_ = std::make_unique<const Parts>(Parts{settings.memory, std::move(folds), std::move(executables.back()),
                                               Delivery(recording, anchors, functional.output_storages),
                                               count_ops(recording.trace, functional.generated),
                                               std::ranges::any_of(recording.nodes, &ir::ObservedNode::random), settings.symbols, std::move(input_strides)});
}

Plan::~Plan() = default;

bool Plan::serves(std::span<const at::Tensor> inputs, std::span<const std::int64_t> symbols) const {
  const auto has_strides = [](const at::Tensor& input, const ir::Shape& strides) { return input.strides() == strides; };
  return symbols.empty() || (std::ranges::equal(symbols, parts_->symbols) && std::ranges::equal(inputs, parts_->input_strides, has_strides));
}

PlanResult Plan::run(std::span<const at::Tensor> inputs, std::span<const at::Tensor> captures, int threads, std::span<const std::int64_t> /*symbols*/) const {
  const CallArguments call{inputs, captures, threads};
  PlanResult result;
  const auto folded = parts_->folds.current(call, result);
  if (!folded) return result;

  GeneratorRollback rollback(parts_->is_random);
  Outputs outputs;
  parts_->executable.run(call, folded->data, parts_->memory->arenas, outputs, result);
  if (result.status != PlanResult::Status::Done) return result;
  result.outputs = parts_->delivery.deliver(call, outputs);
  rollback.keep();
  return result;
}

const OpCounts& Plan::op_counts() const { return parts_->op_counts; }

}  // namespace kiln::runtime
