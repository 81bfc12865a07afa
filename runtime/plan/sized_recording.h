#pragma once

#include <map>
#include <span>

#include "compiler/compile.h"
#include "runtime/plan/aten_call.h"

namespace kiln::runtime {

/// By node of a trace.
using AtenCalls = std::map<std::int32_t, AtenCall>;

/// The calls of a compilation's ATen steps whose arguments are the same at all sizes.
AtenCalls resolve_fixed_calls(const compiler::Compilation& compiled);

/// The recording that a run at some sizes would give. A plan needs little of it, so each part is worked out on demand.
class SizedRecording {
 public:
  /// At the recorded sizes.
  explicit SizedRecording(const ir::Recording& recording) : general_(recording) {}
  /// For a compilation with symbols, where `sizes` is for these values of them.
  SizedRecording(const compiler::Compilation& compiled, const AtenCalls& fixed_calls,
                 std::span<const std::int64_t> symbols, ir::SizeValues& sizes)
      : general_(compiled.general),
        geometry_(&compiled.geometry),
        fixed_calls_(&fixed_calls),
        symbols_(symbols),
        sizes_(&sizes) {}

  /// Its arguments may be expressions.
  [[nodiscard]] const ir::Trace& trace() const { return general_.trace; }
  [[nodiscard]] ir::ObservedValue value(ir::ValueId id) const;
  [[nodiscard]] std::int64_t bytes(ir::StorageId id) const;
  [[nodiscard]] AtenCall call(std::int32_t node) const;

 private:
  const ir::Recording& general_;
  const decompose::Geometry* geometry_ = nullptr;
  const AtenCalls* fixed_calls_ = nullptr;
  std::span<const std::int64_t> symbols_;
  ir::SizeValues* sizes_ = nullptr;
};

}  // namespace kiln::runtime
