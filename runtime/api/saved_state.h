#pragma once

#include <string>
#include <vector>

#include "runtime/engine/engine.h"
#include "serialize/program/state.h"

/// Between what an engine holds and what a file does.
namespace kiln::runtime {

/// The table without its constants.
Weights weights_of(const std::vector<serialize::TableEntry>& table);
Engine::Contents contents_of(const serialize::State& state);
/// It shares the engine's tensors, and leaves `original` to the host.
serialize::State state_of(const Engine& engine, std::vector<bool> training);

/// What to warn of when `state` is saved: no inference trace, one side of a value guard, an op off the allowlist.
std::vector<std::string> save_warnings(const serialize::State& state, const std::string& reason_for_no_trace);

}  // namespace kiln::runtime
