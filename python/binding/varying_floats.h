#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "compiler/ir/signature.h"

namespace kiln::python {

/// Arguments of a call, by their parameters' names, or by position where they have none.
using ArgumentNames = std::set<std::string>;

/// The name of the `child` of a call's Tree.
std::string argument_name(const ir::Tree& call, std::size_t child);
bool is_constant_float(const ir::Tree& argument);

/// Decides which of a wrapper's float arguments are inputs of its plans. A float is a constant of the trace until a
/// call gives it another value than a compiled call did, and again once the model has needed its value.
class VaryingFloats {
 public:
  /// `call` holds its floats as constants.
  [[nodiscard]] ArgumentNames in(const ir::Tree& call);
  /// Notes the constant floats of a call that has a trace.
  void note_compiled(const ir::Tree& call);
  void keep_constant(const ArgumentNames& names);
  /// A call that has the floats of a trace with symbols keeps them all as constants, so that its ranges serve it.
  void note_declared(const std::vector<std::shared_ptr<const ir::GuardedTrace>>& traces);

 private:
  enum class Use : std::uint8_t { Steady, Varying, Constant };
  struct History {
    std::uint64_t first_bits = 0;
    Use use = Use::Steady;
  };
  std::map<std::string, History> histories_;
  std::set<std::map<std::string, std::uint64_t>> declared_;
};

/// For a wrapper without its original: each set of floats that vary in one of its traces. The largest come first, and
/// the last is empty.
std::vector<ArgumentNames> varying_floats_of(const std::vector<std::shared_ptr<const ir::GuardedTrace>>& traces);

}  // namespace kiln::python
