#pragma once

#include <string>
#include <string_view>

#include "compiler/ir/graph.h"

namespace kiln::ir {

std::string to_text(const Sizes& shape);
std::string to_text(const Placement& layout);
std::string to_text(const Number& number);
/// Two primitives have the same text only where they compute the same value.
std::string to_text(const Node& node);
std::string to_text(const Graph& graph);

/// Whether `KILN_DUMP` names a folder.
bool dumping();
/// Writes `text` to a new, numbered file in that folder. Throws `kiln::Error` where it cannot.
void dump(std::string_view name, std::string_view text);

}  // namespace kiln::ir
