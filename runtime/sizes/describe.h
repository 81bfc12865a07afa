#pragma once

#include <span>
#include <string>
#include <vector>

#include "compiler/ir/signature.h"

namespace kiln::runtime {

/// The dotted path to each tensor of a tree: "mask", "batch.ids", "0". A tree that is one tensor calls it "0".
std::vector<std::string> leaf_names(const ir::Tree& tree);

/// As Python spells it, with a tensor as "%3".
std::string describe(const ir::Argument& argument, std::span<const ir::Symbol> symbols = {});
/// "batch from 1 to 64".
std::string describe(const ir::Symbol& symbol);
/// An input's dtype and sizes: "float32[batch, 64]".
std::string describe_input(const ir::GuardedTrace& guarded, std::size_t input);
/// For a person: "(x: float32[1, 64], scale=2) in eval mode".
std::string describe(const ir::Signature& signature);
/// The same, with any symbols and their ranges.
std::string describe(const ir::GuardedTrace& guarded);

}  // namespace kiln::runtime
