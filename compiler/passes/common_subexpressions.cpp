#include <string>
#include <unordered_map>
#include <utility>

#include "compiler/ir/text.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace kiln::passes {

ir::Graph eliminate_common_subexpressions(const ir::Graph& graph) {
  std::unordered_map<std::string, ir::NodeId> seen;
  return rewrite(graph, [&](ir::Graph& result, ir::Node node, ir::NodeId) {
    // An update may be about to be written by ATen, so each keeps its own buffer.
    if (node.has_effect() || node.is<ir::Update>()) return result.add(std::move(node));
    const auto [entry, is_new] = seen.try_emplace(ir::to_text(node), result.size());
    return is_new ? result.add(std::move(node)) : entry->second;
  });
}

}  // namespace kiln::passes
