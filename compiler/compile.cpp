#include "compiler/compile.h"

#include <algorithm>
#include <string>
#include <utility>

#include "compiler/decompose/functionalize.h"
#include "compiler/ir/internal_error.h"
#include "compiler/ir/text.h"

namespace kiln::compiler {
namespace {

void inspect(std::string_view name, const ir::Graph& graph) {
  if (ir::dumping()) ir::dump(std::string(name) + ".graph", ir::to_text(graph));
  ir::verify(graph);
}

/// All kernels are compiled together, so that the threads share them out.
void generate_code(Compilation& result, const Settings& settings) {
  std::vector<Code*> parts{&result.main};
  for (auto& fold : result.folds) parts.push_back(&fold.second);
  std::vector<const lower::Kernel*> kernels;
  for (const Code* part : parts) {
    for (const lower::Kernel& kernel : part->program.kernels) kernels.push_back(&kernel);
  }
  const auto code = codegen::compile_kernels(kernels, settings.tuning.target, settings.threads);
  auto next = code.begin();
  for (Code* part : parts) {
    const auto first = std::exchange(next, next + std::ssize(std::exchange(part->program.kernels, {})));
    part->kernels.assign(first, next);
  }
}

Compilation run_pipeline(const ir::Recording& recording, decompose::Geometry geometry, const Settings& settings) {
  const ir::Target& target = settings.tuning.target;
  Compilation result{.geometry = std::move(geometry)};
  settings.begin_stage(Stage::Optimise);
  codegen::while_llvm_starts(target, settings.threads, [&] {
    decompose::Functional functional =
        decompose::functionalize(recording, result.geometry, settings.default_dtype, settings.encodings);
    result.output_storages = std::move(functional.output_storages);
    result.generated = std::move(functional.generated);
    passes::FoldedGraph optimized = optimize(std::move(functional.graph), settings.tuning, settings.without_pass);
    ir::Target for_folds = target;
    for_folds.runs_seldom = true;
    for (ir::Graph& fold : optimized.folds) {
      Code code{lower::lower(fold, for_folds)};
      result.folds.emplace_back(std::move(fold), std::move(code));
    }
    result.main.program = lower::lower(optimized.main, target, result.output_storages);
  });
  if (ir::dumping()) ir::dump("fuse_and_reuse_buffers.program", lower::to_text(result.main.program));
  settings.begin_stage(Stage::Generate);
  generate_code(result, settings);
  return result;
}

}  // namespace

passes::FoldedGraph optimize(ir::Graph graph, const passes::Tuning& tuning, std::string_view without_pass) {
  const auto run = [&](std::string_view name, const auto& pass, const auto&... arguments) {
    if (name == without_pass) return;
    graph = pass(std::move(graph), arguments...);
    inspect(name, graph);
  };
  inspect("functionalize", graph);

  run("skip_roundings", passes::skip_roundings);
  run("expand_layers", passes::expand_layers, tuning);
  // Functionalisation leaves a view for every read and write, and most are never used.
  run("dead_code", passes::eliminate_dead_code);
  run("block_attention", passes::block_attention);
  run("pack_contractions", passes::pack_contractions, tuning.target);
  run("split_reductions", passes::split_reductions);
  // After packing, so that a weight that is used twice is packed once.
  run("common_subexpressions", passes::eliminate_common_subexpressions);
  run("dead_code", passes::eliminate_dead_code);

  // Last, so that it takes the packing with it.
  if (without_pass == "fold_constants") return {std::move(graph), {}};
  passes::FoldedGraph folded = passes::fold_constants(graph);
  inspect("fold_constants", folded.main);
  return folded;
}

Compilation compile(const ir::Recording& recording, const Settings& settings) {
  return run_pipeline(recording, decompose::observed_geometry(recording), settings);
}

Compilation compile_for_ranges(const ir::Recording& recording, const ir::Trace& symbolic,
                               std::span<const std::int64_t> values, const Settings& settings) {
  std::vector<bool> is_fixed(values.size());
  for (std::size_t i = 0; i < is_fixed.size(); ++i) is_fixed[i] = values[i] < 2;
  for (;;) {
    auto symbols = std::make_unique<ir::Symbols>(symbolic.symbols, values, is_fixed);
    ir::Recording general = recording;
    const bool varies = std::ranges::count(is_fixed, false) > 0;
    try {
      Compilation result = varies ? run_pipeline(general, decompose::generalize(general, symbolic, *symbols), settings)
                                  : compile(general, settings);
      if (ir::dumping()) ir::dump("assumptions", to_text(*symbols));
      result.symbols = std::move(symbols);
      result.general = std::move(general);
      return result;
    } catch (const ir::NeedsFixedSymbols& demand) {
      for (const std::int32_t symbol : demand.symbols) is_fixed[symbol] = true;
    } catch (const ir::InternalError&) {
      // As for a formula that is too long. That must not cost the other sizes their plans.
      if (!varies) throw;
      is_fixed.assign(is_fixed.size(), true);
    }
  }
}

}  // namespace kiln::compiler
