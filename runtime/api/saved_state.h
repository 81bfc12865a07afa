#pragma once

#include <string>
#include <vector>

#include "runtime/engine/engine.h"
#include "serialize/program/state.h"

/// Between what an engine holds and what a file does.
namespace kiln::runtime {

/// The table without its constants.
Weights weights_of(const std::vector<serialize::TableEntry>& table);
/// With the traces of one method, which is empty for `forward`.
Engine::Contents contents_of(const serialize::State& state, const std::string& method = "");
/// It shares the engine's tensors, and leaves `original` to the host.
serialize::State state_of(const Engine& engine, std::vector<bool> training);

/// Adds one of `other`'s traces to `state` as a trace of `method`, with rows for the tensors that only it reads.
void adopt_trace(serialize::State& state, const serialize::State& other, const ir::GuardedTrace& trace,
                 const std::string& method);

/// What to warn of when `state` is saved: no inference trace, one side of a value guard, an op off the allowlist.
std::vector<std::string> save_warnings(const serialize::State& state, const std::string& reason_for_no_trace);

}  // namespace kiln::runtime
