#pragma once

#include <ATen/core/TensorBody.h>

#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/record/findings.h"
#include "runtime/record/value_table.h"

namespace kiln::record {

/// The trace of a run so far, and where each of its tensors came from. Its functions throw `Untraceable`.
class TraceBuilder {
 public:
  /// `state` are the model's parameters and buffers. Both spans outlive the builder.
  TraceBuilder(std::span<const at::Tensor> inputs, std::span<const at::Tensor> state)
      : inputs_(inputs), state_(state) {}

  /// Adds the inputs and begins to watch the state.
  void begin();

  /// The value of a tensor that the run uses. One that it has not met becomes a capture, or a `detach` of its twin.
  ir::ValueId value_of(const at::Tensor& tensor);
  void add_node(ir::TraceNode node, ir::ObservedNode observed = {});

  /// Defines a tensor that was filled from host data as a copy of a constant, since the run may write to it.
  void add_literal(const at::Tensor& tensor);
  /// Makes the rest of the trace hold only for the elements that `tensor` has now.
  void guard_elements(const at::Tensor& tensor);
  /// The same for the sizes of `value`, which host code can read unseen.
  void guard_sizes(ir::ValueId value);

  Findings finish(std::span<const at::Tensor> outputs);

  /// After `finish`: throws where a tensor's lifetime shows that it was not what it was taken for. With
  /// `history_alive`, autograd still holds the run's temporaries.
  void audit_origins(Findings& findings, std::span<const at::Tensor> outputs, bool history_alive) const;
  /// After `finish`: throws where the run stored a tensor, which later calls would not do. The caller holds `inputs`
  /// and `outputs` just once each.
  void audit_escapes(std::span<const at::Tensor> outputs) const;

  [[nodiscard]] bool is_external(const at::Tensor& tensor) const {
    return externals_.contains(tensor.unsafeGetTensorImpl());
  }
  [[nodiscard]] std::size_t node_count() const { return findings_.recording.nodes.size(); }
  [[nodiscard]] ValueTable& values() { return values_; }

  [[nodiscard]] std::span<const at::Tensor> captures() const { return findings_.captures; }

 private:
  ir::ValueId add_capture(const at::Tensor& tensor, std::int32_t row);
  ir::ValueId add_constant_copy(const at::Tensor& tensor);
  std::optional<ir::ValueId> find_source(const at::Tensor& tensor);
  ir::ValueId add_unary(std::string op, ir::ValueId source, const at::Tensor& result,
                        std::vector<ir::NamedArgument> options = {});
  ir::ValueId output_value(const at::Tensor& output);
  [[nodiscard]] bool is_loose_capture(ir::ValueId value) const;

  std::span<const at::Tensor> inputs_;
  std::span<const at::Tensor> state_;
  std::unordered_map<const c10::TensorImpl*, std::int32_t> rows_;
  ValueTable values_;
  Findings findings_;
  /// The positions of the captures that are neither state nor the builder's own constants.
  std::vector<std::size_t> loose_captures_;
  /// The tensors that were taken for the `.data` of an input or of state.
  std::vector<WeakTensor> assumed_aliases_;
  /// The value that each input and capture was added as.
  std::unordered_map<const c10::TensorImpl*, ir::ValueId> externals_;
};

}  // namespace kiln::record
