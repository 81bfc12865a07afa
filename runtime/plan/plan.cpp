#include "runtime/plan/plan.h"

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DefaultDtype.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "compiler/codegen/target.h"
#include "compiler/decompose/functionalize.h"
#include "compiler/ir/internal_error.h"
#include "compiler/ir/text.h"
#include "compiler/passes/passes.h"
#include "runtime/plan/folds.h"
#include "runtime/plan/instances.h"
#include "runtime/record/draw_log.h"
#include "runtime/support/fork_safety.h"

namespace kiln::runtime {
namespace {

OpCounts count_ops(const ir::Trace& trace, const std::vector<bool>& generated) {
  OpCounts counts;
  for (std::size_t i = 0; i < trace.nodes.size(); ++i) {
    const std::string& op = trace.nodes[i].op;
    ++(generated[i] ? counts.generated : counts.aten)[op.substr(0, op.find('.'))];
  }
  return counts;
}

/// What compiling a recording gives.
struct Compilation {
  Blueprint blueprint;
  Folds folds;
  OpCounts op_counts;
};

decompose::Settings settings_for(const ir::Recording& recording, const std::vector<Anchor>& anchors,
                                 const PlanSettings& settings) {
  decompose::Settings source{codegen::host_target(), static_cast<ir::DType>(c10::get_default_dtype_as_scalartype()),
                             settings.winograd, !settings.symbols.empty(), std::vector<bool>(anchors.size())};
  source.target.threads = at::get_num_threads();
  for (std::size_t i = 0; i < anchors.size(); ++i) {
    source.foldable[i] =
        recording.storages[i].anchor >= 0 && !anchors[i].is_input && settings.foldable[anchors[i].position];
  }
  return source;
}

int compiling_threads(const PlanSettings& settings) {
  if (support::came_from_any_fork()) return 1;
  return settings.threads > 0 ? std::min(settings.threads, at::get_num_threads()) : at::get_num_threads();
}

Compilation compile(const ir::Recording& recording, decompose::Geometry geometry, const PlanSettings& settings) {
  std::optional<PhaseTimes::Span> phase(std::in_place, *settings.memory->times, PhaseTimes::Phase::Optimise);
  Compilation result{{.geometry = std::move(geometry), .anchors = find_anchors(recording)},
                     {settings.memory, settings.frozen_weights}};
  Blueprint& blueprint = result.blueprint;
  const decompose::Settings source = settings_for(recording, blueprint.anchors, settings);
  const int threads = compiling_threads(settings);
  passes::FoldedGraph optimized;
  std::vector<lower::Program> programs;
  codegen::while_llvm_starts(source.target, threads, [&] {
    decompose::Functional functional = decompose::functionalize(recording, blueprint.geometry, source);
    blueprint.output_storages = std::move(functional.output_storages);
    result.op_counts = count_ops(recording.trace, functional.generated);
    optimized = passes::optimize(std::move(functional.graph), source.target, settings.without_pass);
    programs.reserve(optimized.folds.size() + 1);
    for (const ir::Graph& fold : optimized.folds) programs.push_back(lower::lower(fold, source.target));
    programs.push_back(lower::lower(optimized.main, source.target));
  });
  if (ir::dumping()) ir::dump("fuse_and_reuse_buffers.program", lower::to_text(programs.back()));

  phase.emplace(*settings.memory->times, PhaseTimes::Phase::Generate);
  // All kernels are compiled together, so that the threads share them out.
  std::vector<const lower::Kernel*> kernels;
  for (const lower::Program& program : programs) {
    for (const lower::Kernel& kernel : program.kernels) kernels.push_back(&kernel);
  }
  const std::vector<codegen::MachineCode> code = codegen::compile_kernels(kernels, source.target, threads);

  auto next = code.begin();
  for (std::size_t i = 0; i < optimized.folds.size(); ++i) {
    const auto first = std::exchange(next, next + std::ssize(programs[i].kernels));
    Executable fold(std::move(programs[i]), {first, next}, recording, blueprint.anchors, /*resident=*/true);
    result.folds.add(optimized.folds[i], std::move(fold), blueprint.anchors);
  }
  blueprint.code.assign(next, code.end());
  blueprint.program = std::move(programs.back());
  blueprint.program.kernels = std::vector<lower::Kernel>();
  return result;
}

/// Leaves as many symbols open as it can, and gives `recording` the expressions of those.
Compilation compile_for_ranges(ir::Recording& recording, const PlanSettings& settings) {
  std::vector<bool> is_fixed(settings.symbols.size());
  for (std::size_t i = 0; i < is_fixed.size(); ++i) is_fixed[i] = settings.symbols[i] < 2;
  for (;;) {
    auto symbols = std::make_unique<ir::Symbols>(settings.symbolic->symbols, settings.symbols, is_fixed);
    ir::Recording general = recording;
    try {
      const bool varies = std::ranges::count(is_fixed, false) > 0;
      Compilation result = compile(
          general,
          varies ? decompose::generalize(general, *settings.symbolic, *symbols) : decompose::observed_geometry(general),
          settings);
      if (ir::dumping()) ir::dump("assumptions", to_text(*symbols));
      result.blueprint.symbols = std::move(symbols);
      recording = std::move(general);
      return result;
    } catch (const ir::NeedsFixedSymbols& demand) {
      for (const std::int32_t symbol : demand.symbols) is_fixed[symbol] = true;
    } catch (const ir::InternalError&) {
      // As for a formula that is too long. That must not cost the other sizes their plans.
      if (std::ranges::count(is_fixed, false) == 0) throw;
      is_fixed.assign(is_fixed.size(), true);
    }
  }
}

bool lies_as(const at::Tensor& tensor, const ir::Layout& layout) {
  if (tensor.sizes() != layout.sizes) return false;
  for (std::size_t d = 0; d < layout.sizes.size(); ++d) {
    if (layout.sizes[d] != 1 && tensor.strides()[d] != layout.strides[d]) return false;
  }
  return true;
}

}  // namespace

struct Plan::Parts {
  std::shared_ptr<PlanMemory> memory;
  Folds folds;
  OpCounts op_counts;
  bool is_random = false;
  /// One of the two is set.
  std::optional<Instance> only;
  std::optional<Instances> by_size;
};

Plan::Plan(const ir::Recording& recording, const PlanSettings& settings) {
  std::optional<ir::Recording> general;
  if (!settings.symbols.empty()) general = recording;
  Compilation compiled = general ? compile_for_ranges(*general, settings)
                                 : compile(recording, decompose::observed_geometry(recording), settings);
  auto parts = std::make_unique<Parts>(Parts{settings.memory, std::move(compiled.folds), std::move(compiled.op_counts),
                                             std::ranges::any_of(recording.nodes, &ir::ObservedNode::random)});
  if (general) {
    parts->by_size.emplace(std::move(compiled.blueprint), std::move(*general));
  } else {
    parts->only = compiled.blueprint.instance(std::move(compiled.blueprint.program), recording);
  }
  parts_ = std::move(parts);
}

Plan::~Plan() = default;

bool Plan::serves(std::span<const at::Tensor> inputs, std::span<const std::int64_t> symbols) const {
  if (!parts_->by_size) return true;
  const auto instance = parts_->by_size->at(symbols);
  return instance && std::ranges::equal(inputs, instance->inputs, lies_as);
}

PlanResult Plan::run(std::span<const at::Tensor> inputs, std::span<const at::Tensor> captures, int threads,
                     std::span<const std::int64_t> symbols, c10::function_ref<void()> between_steps) const {
  const auto sized = parts_->by_size ? parts_->by_size->at(symbols) : nullptr;
  const Instance* instance = parts_->only ? &*parts_->only : sized.get();
  if (instance == nullptr) throw ir::InternalError("a plan is run at sizes that it does not serve");
  const CallArguments call{inputs, captures, threads, between_steps};
  PlanResult result;
  const auto folded = parts_->folds.current(call, result);
  if (!folded) return result;

  // An empty `optional` would have a log's kilobytes cleared on every call.
  const auto draws = parts_->is_random ? std::make_unique<record::DrawLog>() : nullptr;
  auto rewind = c10::make_scope_exit([&] {
    if (draws) draws->rewind();
  });
  Outputs outputs;
  instance->executable.run(call, folded->data, parts_->memory->arenas, outputs, result);
  if (result.status != PlanResult::Status::Done) return result;
  result.outputs = instance->delivery.deliver(call, outputs);
  rewind.release();
  return result;
}

const OpCounts& Plan::op_counts() const { return parts_->op_counts; }

}  // namespace kiln::runtime
