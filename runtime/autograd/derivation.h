#pragma once

#include <ATen/core/TensorBody.h>

#include <cstdint>
#include <span>
#include <vector>

#include "compiler/ir/recording.h"

namespace kiln::runtime {

/// How autograd sees a trace, whatever its sizes. Its *sources* are its inputs and then its captures.
struct Derivation {
  struct Source {
    bool needs_gradient = false;
    bool is_written = false;
    /// It is a weight or the like, which outlives the call.
    bool is_capture = false;
    bool operator==(const Source&) const = default;
  };
  struct Output {
    bool has_history = false;
    /// The caller wants its values, and not only its gradient. These come first.
    bool is_delivered = true;
    /// The last node that defines or writes it.
    std::size_t last_node = 0;
    /// The other outputs with a history that it is computed from, by a way that passes none of them.
    std::vector<std::size_t> upstream;
    /// By source: whether its values may depend on it.
    std::vector<bool> reads;
    bool operator==(const Output&) const = default;
  };

  /// Fills in what the recording shows of the `sources` and `outputs`, which stand beside its trace's.
  Derivation(const ir::Recording& recording, std::vector<Source> sources, std::vector<Output> outputs);

  [[nodiscard]] bool has_chained_outputs() const;
  bool operator==(const Derivation&) const = default;

  std::vector<Source> sources;
  std::vector<Output> outputs;
  bool is_random = false;
  /// The same for traces that differ only in their sizes.
  std::uint64_t digest = 0;
};

/// The trace at these values of its symbols, with its captures as further inputs.
ir::Trace with_sources_as_inputs(const ir::Trace& trace, std::span<const std::int64_t> symbols);

}  // namespace kiln::runtime
