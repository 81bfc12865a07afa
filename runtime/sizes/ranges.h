#pragma once

#include <ATen/core/TensorBody.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "runtime/sizes/specs.h"

namespace kiln::runtime {

/// How tensors stand to a trace that has symbols.
struct RangeFit {
  enum class Kind : std::uint8_t {
    Within,
    /// They are within the ranges, but one of the trace's conditions fails, or it was not confirmed for them.
    Excluded,
    OutOfRange,
    /// A rank or a fixed size differs, or sizes that are declared to go together do not.
    OtherShape,
  };

  static constexpr std::size_t kMostSymbols = 64;

  RangeFit(const ir::Trace& trace, std::span<const at::Tensor> inputs);

  Kind kind = Kind::OtherShape;
  /// Complete unless the shape is another.
  c10::SmallVector<std::int64_t, 4> symbols;
  /// Where the fault lies, if in one size.
  std::size_t input = 0;
  std::int64_t dimension = -1;
};

/// Whether the tensors have the dtypes of the trace's inputs, and its sizes or sizes within its ranges.
bool takes_shapes_of(const ir::GuardedTrace& guarded, std::span<const at::Tensor> inputs);
/// The same for shapes alone.
bool takes_shapes(const ir::GuardedTrace& guarded, std::span<const ir::Shape> shapes);
std::vector<ir::Shape> example_shapes(const ir::Signature& signature);

/// Whether it has ranges that hold as a whole, and not only at the sizes that were confirmed.
inline bool is_proven(const ir::Trace& trace) { return !trace.symbols.empty() && trace.confirmed.empty(); }
/// Whether the two are for calls that differ at most in their tensors' sizes and strides.
bool is_same_kind(const ir::Signature& a, const ir::Signature& b);

/// What the trace wants inputs of these sizes to be like. One with symbols holds for dense tensors whose dimensions lie
/// in memory in the order of its example's.
std::vector<ir::InputSpec> wanted_specs(const ir::GuardedTrace& guarded, std::span<const at::Tensor> inputs);
ir::InputSpec resized_spec(const ir::InputSpec& example, ir::Shape sizes);
/// Likewise, but with each input's own order of dimensions where an output could inherit it.
std::vector<ir::InputSpec> dense_specs(const ir::GuardedTrace& guarded, std::span<const at::Tensor> inputs);
/// For two of the same sizes: whether their strides are the same wherever they matter.
bool lie_alike(const ir::InputSpec& a, const ir::InputSpec& b);

/// A clause that says why a trace with symbols does not take these sizes, or nothing where no one size is at fault. It
/// quotes only sizes that were not confirmed, so otherwise it is the same for all that have the same fault.
std::string describe_misfit(const ir::GuardedTrace& guarded, std::span<const at::Tensor> inputs);

}  // namespace kiln::runtime
