#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <vector>

namespace kiln::record {

/// Runs the `bernoulli_` behind a dropout, whose arguments are on top of `stack`, with ATen's numbers and many times as
/// fast. Returns false, having done nothing, for any other call, and where this LibTorch draws in another way.
bool draw_in_bulk(const c10::FunctionSchema& schema, std::vector<c10::IValue>& stack);

}  // namespace kiln::record
