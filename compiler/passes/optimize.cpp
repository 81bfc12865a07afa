#include <string>
#include <utility>

#include "compiler/ir/text.h"
#include "compiler/passes/passes.h"

namespace kiln::passes {
namespace {

void inspect(std::string_view name, const ir::Graph& graph) {
  if (ir::dumping()) ir::dump(std::string(name) + ".graph", ir::to_text(graph));
  ir::verify(graph);
}

}  // namespace

FoldedGraph optimize(ir::Graph graph, const ir::Target& target, std::string_view without) {
  const auto run = [&](std::string_view name, const auto& pass) {
    if (name == without) return;
    graph = pass(std::move(graph));
    inspect(name, graph);
  };
  inspect("functionalize", graph);

  // Functionalisation leaves a view for every read and write, and most are never used.
  run("dead_code", eliminate_dead_code);
  run("block_attention", block_attention);
  run("pack_contractions", [&](const ir::Graph& input) { return pack_contractions(input, target); });
  run("split_reductions", split_reductions);
  // After packing, so that a weight that is used twice is packed once.
  run("common_subexpressions", eliminate_common_subexpressions);
  run("dead_code", eliminate_dead_code);

  // Last, so that it takes the packing with it.
  if (without == "fold_constants") return {std::move(graph), {}};
  FoldedGraph folded = fold_constants(graph);
  inspect("fold_constants", folded.main);
  return folded;
}

}  // namespace kiln::passes
