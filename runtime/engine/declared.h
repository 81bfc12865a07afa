#pragma once

#include <ATen/core/TensorBody.h>

#include <optional>
#include <string>
#include <vector>

#include "runtime/engine/call.h"
#include "runtime/engine/recorded_call.h"
#include "runtime/engine/store.h"

/// Traces with symbols in a wrapper that has its original. The original stays the truth: each plan that is built from
/// such a trace is first compared with a watched run of the original, whose guard it then takes.
namespace kiln::runtime {

/// A trace with symbols, and the tensors that its captures number.
struct Declaration {
  ir::Trace trace;
  std::vector<at::Tensor> captures;
};

/// The entry that holds the declaration, with the call that `original` was recorded from as its example.
Entry declared_entry(Declaration declaration, const Call& example, const Entry& original, const Weights& weights);

/// The entries with symbols that bear on one call. They live as long as the version does.
struct DeclaredFor {
  DeclaredFor(Call& call, const Store::Version& version);

  /// The call is within its ranges, and the model is as it was.
  const Entry* source = nullptr;
  /// Likewise, but the model has changed.
  const Entry* outdated = nullptr;
  const Entry* out_of_range = nullptr;
};

/// A recorded replay of a trace with symbols, which has been taken back.
class RangeCheck {
 public:
  RangeCheck(Call& call, const Entry& source, const Weights& weights);

  /// How a run of the original on the same call differed, as a clause, or nothing.
  [[nodiscard]] std::string difference_from(const RecordedCall& original) const;
  /// The entry for the whole range, where the original's run bears it out.
  [[nodiscard]] std::optional<Entry> confirmed_by(const RecordedCall& original) const;

 private:
  const Entry* source_;
  bool ran_on_copies_ = false;
  /// An input's dimensions lie in memory in another order than the example's.
  bool has_other_order_ = false;
  RecordedCall replay_;
  std::string error_;
};

}  // namespace kiln::runtime
