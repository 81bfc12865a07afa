#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/api/saved_state.h"
#include "tools/commands.h"

namespace kiln::tools {

/// The numbers of all the traces, or the one that `--trace` chose. Throws where that leaves none.
std::vector<std::size_t> traces_to_consider(const serialize::State& state, std::optional<std::size_t> chosen);

/// Loads a file to run it, and applies the options that hold for the whole process.
serialize::State load_to_run(const CallOptions& options);

/// A call of a saved model. Its modes, and its arguments other than tensors, are those of one trace's signature.
struct PreparedCall {
  std::shared_ptr<const ir::GuardedTrace> trace;
  std::vector<at::Tensor> inputs;

  /// Under `no_grad`. Warnings go to standard error.
  runtime::Outcome operator()(runtime::Engine& engine) const;
};

/// Both prefer a trace in eval mode. This reads the `--input` files, and throws unless they fit exactly one signature.
PreparedCall call_on_files(const serialize::State& state, const CallOptions& options);
/// Floats are seeded noise, and all else is ones: a valid token id, and a mask that hides nothing.
PreparedCall call_on_made_up_inputs(const serialize::State& state, const CallOptions& options);

}  // namespace kiln::tools
