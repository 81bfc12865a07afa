#pragma once

#include <ATen/core/TensorBody.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/engine/call.h"
#include "runtime/engine/store.h"
#include "runtime/engine/tracing.h"

/// Traces with symbols in a wrapper that has its original. The original stays the truth: each plan that is built from
/// such a trace is first compared with a watched run of the original, whose guard it then takes.
namespace kiln::runtime {

/// A trace with symbols, and the tensors that its captures number.
struct Declaration {
  ir::Trace trace;
  std::vector<at::Tensor> captures;
};

/// As `Engine::rehearse`; `name` is the model's.
Tracing rehearse_original(const std::string& name, Call& call, const Store& store);

struct Trial {
  /// It holds the declaration, with the call as its example, and its rows are those of `table`.
  Entry entry;
  std::shared_ptr<const Store::Table> table;
  /// As `Engine::difference`.
  std::string difference;
};
Trial try_declaration(const std::string& name, Call& call, Declaration declaration, const Store& store);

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
class Rehearsal {
 public:
  Rehearsal(Call& call, const Entry& source, const Store::Table& table);

  /// How a run of the original on the same call differed, as a clause, or nothing.
  [[nodiscard]] std::string difference_from(const Tracing& original) const;
  /// The entry for the whole range, where the original's run bears it out.
  [[nodiscard]] std::optional<Entry> confirmed_by(const Tracing& original) const;

 private:
  const Entry* source_;
  bool ran_on_copies_ = false;
  Tracing replay_;
  std::string error_;
};

}  // namespace kiln::runtime
