#pragma once

#include <ATen/core/TensorBody.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "compiler/ir/recording.h"
#include "compiler/ir/signature.h"

namespace kiln::record {

/// What a run does to one of its inputs or captures.
enum class Access : std::uint8_t {
  Read,
  /// Written as `batch_norm` writes its statistics, leaving the version counter alone.
  QuietWrite,
  Write,
};

/// All that was learned from one run.
struct Findings {
  /// Why the run cannot stand for later ones, as a clause. Where it is set, the rest means nothing.
  std::string refusal;
  /// The refusal may not hold for the next call.
  bool may_settle = false;

  /// Each capture's `tensor` is its own position.
  ir::Recording recording;
  /// Beside the trace's captures: the tensor, and its position among the recorder's `state`, or -1.
  std::vector<at::Tensor> captures;
  std::vector<std::int32_t> rows;
  /// For the inputs, then the captures.
  std::vector<Access> access;
  /// Replaying the trace under autograd gives the run's gradients.
  bool differentiable = false;
  /// The run applied a custom `autograd::Function`, whose backward is not in the trace.
  bool ran_custom_function = false;
  /// Below autograd: the run went backward, and no output is left with a history that could be differentiated.
  bool has_spent_history = false;
};

/// The pairs among the inputs and then the captures that share memory where the run writes to one of them. A plan holds
/// only for the pairs that were recorded.
std::vector<ir::InputOverlap> written_overlaps(std::span<const at::Tensor> inputs, std::span<const at::Tensor> captures,
                                               const std::vector<Access>& access);

}  // namespace kiln::record
