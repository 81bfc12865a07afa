#pragma once

#include <ATen/core/TensorBody.h>
#include <kiln/options.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "compiler/ir/signature.h"

namespace kiln::serialize {

/// A row of the tensor table. Tied weights have a row for each name, which hold the same tensor.
struct TableEntry {
  enum class Kind : std::uint8_t { Parameter, Buffer, NonPersistentBuffer, Constant };
  Kind kind = Kind::Constant;
  /// The original's own dotted key. Unique in the table; a constant's is made up.
  std::string name;
  at::Tensor tensor;
};

/// A Python original as its pickle, which C++ carries and never opens.
struct OpaqueOriginal {
  std::string pickle;
  /// The tensors that the pickle refers to by position. Most are rows of the table too.
  std::vector<at::Tensor> tensors;
};

struct Versions {
  std::string kiln;
  std::string torch;
};

/// The half of a wrapper that is saved: plain data, with nothing that points at code or at this process.
struct State {
  Options options;
  /// The original's class or function name, for messages.
  std::string name;
  /// As `Signature::training`: the modes that the modules are in now.
  std::vector<bool> training;
  /// Indexed by `ir::TensorId`.
  std::vector<TableEntry> tensors;
  std::vector<std::shared_ptr<const ir::GuardedTrace>> traces;
  std::optional<OpaqueOriginal> original;
  /// Of the file that this was loaded from. A save writes the running versions instead.
  Versions written_by;
};

}  // namespace kiln::serialize
