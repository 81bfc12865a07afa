#include <algorithm>
#include <string>
#include <unordered_map>
#include <utility>

#include "compiler/ir/text.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/rewrite.h"

namespace kiln::passes {
namespace {

/// Most nodes are pointwise, and their operands give their shapes, which would take longest to spell.
std::string identity_of(const ir::Node& node) {
  const auto* pointwise = node.as<ir::Pointwise>();
  if (pointwise == nullptr) return ir::to_text(node);
  std::string key{'\0', static_cast<char>(pointwise->op), static_cast<char>(node.dtype)};
  const auto append = [&](std::int32_t number) { key.append(reinterpret_cast<const char*>(&number), sizeof(number)); };
  append(node.strip.number);
  std::ranges::for_each(node.operands, append);
  return key;
}

}  // namespace

ir::Graph eliminate_common_subexpressions(const ir::Graph& graph) {
  std::unordered_map<std::string, ir::NodeId> seen;
  return rewrite(graph, [&](ir::Graph& result, ir::Node node, ir::NodeId) {
    // An update is about to be written by ATen, so each keeps its own buffer. Loops that begin alike go on
    // differently.
    if (node.has_effect() || node.is<ir::Update, ir::Carried>()) return result.add(std::move(node));
    const auto [entry, is_new] = seen.try_emplace(identity_of(node), result.size());
    return is_new ? result.add(std::move(node)) : entry->second;
  });
}

}  // namespace kiln::passes
