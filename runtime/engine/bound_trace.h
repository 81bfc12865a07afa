#pragma once

#include <ATen/core/TensorBody.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "compiler/ir/signature.h"

namespace kiln::runtime {

/// A parameter or buffer under its dotted name. Tied weights have a row for each name, which hold the same tensor.
struct Weight {
  enum class Kind : std::uint8_t { Parameter, Buffer, NonPersistentBuffer };
  Kind kind = Kind::Parameter;
  std::string name;
  at::Tensor tensor;
};
using Weights = std::vector<Weight>;

/// A trace with the tensors that it captures. The vectors lie beside the trace's captures.
class BoundTrace {
 public:
  static constexpr std::int32_t kConstant = -1;

  std::shared_ptr<const ir::GuardedTrace> guarded;
  std::vector<at::Tensor> captures;
  /// Each capture's row among the wrapper's weights, or `kConstant`.
  std::vector<std::int32_t> rows;

  explicit BoundTrace(std::shared_ptr<const ir::GuardedTrace> trace = nullptr) : guarded(std::move(trace)) {}
  /// Also notes the tensor's dtype, sizes and strides, which the trace assumes.
  void add_capture(const at::Tensor& tensor, std::int32_t row);

  [[nodiscard]] bool has_symbols() const { return !guarded->trace.symbols.empty(); }
  /// Whether the trace can be replayed on the captures as they are now.
  [[nodiscard]] bool captures_keep_their_shapes() const;
  /// Whether a plan can run on them, which needs their strides too.
  [[nodiscard]] bool captures_keep_their_layouts() const;
  /// Whether the two are the same trace over the same weights and equal constants.
  [[nodiscard]] bool says_the_same_as(const BoundTrace& other) const;

 private:
  std::vector<ir::InputSpec> specs_;
  /// The specs again, end to end for every call to read: each one's dtype and rank, then each size with its stride.
  std::vector<std::int64_t> packed_specs_;
};

}  // namespace kiln::runtime
