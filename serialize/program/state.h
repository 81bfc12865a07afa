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

/// What a language model's file needs to generate, beside the traces of the methods that this names.
struct Generation {
  /// It takes ids, the position of the first, the cache's tensors, and after an encoder what that was given and gave.
  static constexpr const char* kStep = "generate.step";
  /// The same for position 0, which a model may treat as a special case. After an encoder, it also returns the keys and
  /// values that later steps take last.
  static constexpr const char* kBegin = "generate.begin";
  /// It takes ids and their mask.
  static constexpr const char* kEncode = "generate.encode";

  std::int64_t vocabulary = 0;
  std::int64_t cache_tensors = 0;
  /// Where the model has an encoder, the token with which its decoder begins.
  std::optional<std::int64_t> start_token;
  /// The rest is the model's generation configuration. A limit of 0 is none.
  std::vector<std::int64_t> stop_tokens;
  std::int64_t pad_token = 0;
  std::int64_t min_new_tokens = 0;
  std::int64_t max_new_tokens = 0;
  std::int64_t max_length = 0;
  bool do_sample = false;
  double temperature = 1;
  std::int64_t top_k = 0;
  double top_p = 1;
  double repetition_penalty = 1;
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
  /// Those that are compiled beside `forward`, whether or not they have a trace yet.
  std::vector<std::string> methods;
  std::optional<Generation> generation;
};

}  // namespace kiln::serialize
