#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "serialize/program/state.h"

namespace kiln::serialize {

/// Whether a loaded trace may call `op`, named as in `ir::TraceNode`. Safe from any thread.
bool is_allowed_op(std::string_view op);

/// Allows an op for the rest of the process: every overload ("torchvision::nms") or one ("mylib::blur.out").
void allow_op(std::string op);

/// The ops of the state's traces that a program which never calls `allow_op` refuses. Sorted, each once.
std::vector<std::string> ops_off_default_allowlist(const State& state);

}  // namespace kiln::serialize
