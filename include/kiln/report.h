#pragma once

#include <kiln/export.h>

#include <cstdint>
#include <iosfwd>
#include <map>
#include <string>
#include <vector>

namespace kiln {

/// What a wrapper has done in this process. It prints for a person.
struct Report {
  /// The original's class or function name.
  std::string name;
  /// Recorded runs of the original.
  std::int64_t traces = 0;
  /// Plans built.
  std::int64_t compilations = 0;
  std::int64_t compiled_calls = 0;
  /// Calls that ran the original, or replayed a trace op by op where there is none.
  std::int64_t fallback_calls = 0;
  /// Each reason once, in the order met.
  std::vector<std::string> fallback_reasons;
  /// Op name to count, over the plans built: those that run as generated code, and those that run through ATen.
  std::map<std::string, std::int64_t> jit_ops;
  std::map<std::string, std::int64_t> aten_ops;
  /// The calls that the stored traces serve, as text.
  std::vector<std::string> signatures;
  /// What getting ready has cost so far, by phase: "trace", "optimise", "generate" and "pack".
  std::map<std::string, double> compile_seconds;
  /// Those of the compiled calls in which the original's own code ran, while plans did the work of its ops.
  std::int64_t followed_calls = 0;
  std::vector<std::string> follow_reasons;
  /// Backward passes that a plan ran. Each segment of a followed call has its own.
  std::int64_t compiled_backward_passes = 0;
};

KILN_API std::ostream& operator<<(std::ostream& stream, const Report& report);

}  // namespace kiln
