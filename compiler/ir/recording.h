#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "compiler/ir/dtype.h"
#include "compiler/ir/layout.h"
#include "compiler/ir/trace.h"

namespace kiln::ir {

using StorageId = std::int32_t;

/// A run of memory that tensors are views of.
///
/// An input or capture has a storage of its own that spans just its elements, whatever else shares its allocation, and
/// the views made of it have that storage too. The exception: where such tensors overlap in memory and the trace
/// writes to one of them, they share one storage that spans them all, and a plan holds only for the same overlap.
struct ObservedStorage {
  /// The input or capture that locates this storage on a later call (it starts that value's `layout.offset` elements
  /// before the tensor's data), or -1 where an op of the trace allocated it.
  ValueId anchor = -1;
  /// The largest size that it had.
  std::int64_t bytes = 0;
};

struct ObservedValue {
  DType dtype = DType::Float32;
  /// In elements of `dtype`, from the start of `storage`.
  Layout layout;
  StorageId storage = 0;
  /// The tensor is a lazily conjugated or negated view, so its memory does not hold its values.
  bool conjugated = false;
  bool negated = false;
  /// It is an input without dimensions that stands for a scalar argument, and so promotes as a number does.
  bool is_number = false;
};

struct ObservedNode {
  /// The arguments whose elements the op wrote or may write, whatever its schema says. An op that changes only a
  /// tensor's sizes or strides, such as `t_`, writes nothing: it defines a new view.
  std::vector<ValueId> writes;
  /// The op drew from the default generator.
  bool random = false;
};

/// Where a trace's backward pass begins among its nodes, inputs and outputs.
struct BackwardStart {
  std::size_t node = 0;
  std::size_t input = 0;
  std::size_t output = 0;
};

/// A Trace with what the recorder saw as it ran. The observations are never saved, so the sizes and strides that reach
/// the code generator are never taken from a file.
struct Recording {
  Trace trace;
  std::vector<ObservedValue> values;  ///< By ValueId.
  std::vector<ObservedStorage> storages;
  std::vector<ObservedNode> nodes;  ///< Beside `trace.nodes`.
  /// For a forward and a backward pass that are run apart. The second writes none of the caller's memory, and its
  /// outputs lie in storages of its own.
  std::optional<BackwardStart> backward;
  /// Its weights change from call to call, so nothing is computed from them in advance.
  bool trains = false;
};

}  // namespace kiln::ir
