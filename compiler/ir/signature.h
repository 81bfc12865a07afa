#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "compiler/ir/dtype.h"
#include "compiler/ir/layout.h"
#include "compiler/ir/trace.h"

namespace kiln::ir {

/// The nesting of a call's arguments or results, with the tensors taken out. They are its `Tensor` leaves, in order.
struct Tree {
  enum class Kind : std::uint8_t {
    Tensor,
    Constant,  ///< None, a number or a string, in `constant`; `type` tells a dtype, device or enum from a plain one.
    Tuple,
    List,
    Dict,    ///< `keys` holds a constant for each child.
    Record,  ///< A named tuple, dataclass or the like: `type` is "module:qualname" and `keys` are its field names.
    Call,    ///< The root of a call's arguments: `keys` holds each one's name, or None where it has none.
  };
  Kind kind = Kind::Tensor;
  Argument constant;
  std::string type;
  std::vector<Argument> keys;
  std::vector<Tree> children;
  bool operator==(const Tree&) const = default;
};

struct InputSpec {
  DType dtype = DType::Float32;
  Shape sizes;
  Shape strides;
  bool operator==(const InputSpec&) const = default;
};

/// An input that overlaps an earlier one in memory, in a trace that writes to one of them.
struct InputOverlap {
  std::int32_t input = 0;
  std::int32_t earlier_input = 0;
  std::int64_t byte_distance = 0;  ///< From the earlier input's data to this one's.
  bool operator==(const InputOverlap&) const = default;
};

/// The guards of a Trace that mean the same in every process.
struct Signature {
  Tree arguments;
  std::vector<InputSpec> inputs;
  std::vector<InputOverlap> overlaps;
  /// The `training` flag of the module and of each module below it, in `modules()` order. Empty for a callable.
  std::vector<bool> training;
  DType default_dtype = DType::Float32;
  /// The positions of inputs that must be different tensors, because the run asked whether they were the same.
  std::vector<std::int32_t> distinct_inputs;
  /// The dtype of CPU autocast, if the call was made under it. The trace holds the casts that it made.
  std::optional<DType> autocast;
  bool operator==(const Signature&) const = default;
};

/// A Trace with all that is needed to call it.
struct GuardedTrace {
  Signature signature;
  Trace trace;
  /// Its leaves are `trace.outputs`.
  Tree results;
  /// Replaying it under autograd gives the original's gradients.
  bool differentiable = false;
  /// In a saved state, the method that it is a trace of. It is empty for `forward`, and for a callable.
  std::string method;
  bool operator==(const GuardedTrace&) const = default;
};

}  // namespace kiln::ir
