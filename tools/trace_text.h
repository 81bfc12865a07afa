#pragma once

#include <string>
#include <vector>

#include "serialize/program/state.h"

namespace kiln::tools {

/// With commas between them, or "none".
std::string listed(const std::vector<std::string>& names);

/// "float32[2, 3]".
std::string describe_tensor(const at::Tensor& tensor);

/// In both, names from the file are made `printable`.
std::string trace_as_text(const serialize::State& state, std::size_t index);
std::string trace_as_graphviz(const serialize::State& state, std::size_t index);

}  // namespace kiln::tools
