#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "serialize/program/state.h"

namespace kiln::serialize {

/// The newest format that this version reads.
inline constexpr std::int64_t kFormat = 2;

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// A State as the parts of the saved dict, for a caller whose own pickler writes them. The dict is, in this order:
///
///     "kiln_format"       int
///     "program"           str, JSON
///     "state_dict"        {str: Tensor}   the table's parameters and persistent buffers
///     "constants"         {str: Tensor}   its other rows
///     "original"          bytes           only with a Python original
///     "original_tensors"  [Tensor]        only with a Python original
///
/// `save` pickles the dict itself, and `torch.save(fast)` pickles the call `kiln._rebuild(dict)`. `load` reads both,
/// and ignores other keys and any state that the pickle sets on the call's result. Default `torch.load` accepts
/// `bytes` unless they are empty. A tensor that appears twice is one object, before and after.
struct Contents {
  std::int64_t format = 1;
  std::string program;
  NamedTensors state_dict;
  NamedTensors constants;
  std::optional<OpaqueOriginal> original;
};

/// What a load does with a trace that names an op off the allowlist.
enum class UnlistedOps : std::uint8_t {
  Refuse,  ///< Throws `FormatError`.
  Drop,    ///< Leaves the trace out: the caller has an original to trace again.
  Accept,  ///< Keeps it: the caller runs code from the file anyway.
};

/// The oldest format that can hold the state, which is the one that a save writes.
std::int64_t format_of(const State& state);

/// Throws `FormatError` for a format that this version does not read.
void check_format(std::int64_t format);

/// The tensors are the state's own, not copies. Throws `FormatError` for a state that `from_contents` would refuse.
Contents to_contents(const State& state);

/// Throws `FormatError` unless the program is well formed: ids are in range, each value is defined once and before
/// its use, and the signature and result trees fit their trace. Whether a node fits its op's schema is not checked.
/// The tensors are the given ones, made to require gradients where the saved ones did.
State from_contents(Contents contents, UnlistedOps unlisted = UnlistedOps::Refuse);

}  // namespace kiln::serialize
