#pragma once

#include <memory>
#include <span>
#include <vector>

#include "compiler/compile.h"
#include "runtime/plan/delivery.h"

namespace kiln::runtime {

/// What the instances of a compilation share.
struct InstancePattern {
  /// `recording` is what was compiled.
  InstancePattern(const compiler::Compilation& compiled, const ir::Recording& recording, std::vector<Anchor> anchors);

  std::vector<Anchor> anchors;
  std::shared_ptr<const Blueprint> blueprint;
  Delivery delivery;
};

/// All that a plan needs to run at one set of sizes.
struct Instance {
  /// `program` is the compilation's, with constant sizes.
  Instance(const InstancePattern& pattern, lower::Program program, const SizedRecording& recording);

  Executable executable;
  Delivery delivery;
  std::vector<ir::Layout> inputs;
};

/// Makes instances of a compilation as sizes come, and keeps the latest. That takes arithmetic, and no compiling.
class Instances {
 public:
  Instances(compiler::Compilation compiled, std::vector<Anchor> anchors);

  /// Null where the compilation does not hold for these values.
  [[nodiscard]] std::shared_ptr<const Instance> at(std::span<const std::int64_t> symbols) const;

 private:
  [[nodiscard]] std::shared_ptr<const Instance> make(std::span<const std::int64_t> symbols) const;

  struct Kept {
    c10::SmallVector<std::int64_t, 4> symbols;
    std::shared_ptr<const Instance> instance;
  };

  compiler::Compilation compiled_;
  InstancePattern pattern_;
  AtenCalls fixed_calls_;
  /// The latest to be used comes first. Guarded by `support::brief_lock` on this object.
  mutable std::vector<Kept> kept_;
};

}  // namespace kiln::runtime
