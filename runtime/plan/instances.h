#pragma once

#include <memory>
#include <span>
#include <vector>

#include "compiler/compile.h"
#include "runtime/plan/delivery.h"

namespace kiln::runtime {

/// All that a plan needs to run at one set of sizes.
struct Instance {
  /// `program` and `recording` are the compilation's, with constant sizes.
  Instance(const compiler::Compilation& compiled, lower::Program program, const ir::Recording& recording,
           const std::vector<Anchor>& anchors);

  Executable executable;
  Delivery delivery;
  std::vector<ir::Layout> inputs;
};

/// Makes instances of a compilation as sizes come, and keeps the latest. That takes arithmetic, and no compiling.
class Instances {
 public:
  Instances(compiler::Compilation compiled, std::vector<Anchor> anchors)
      : compiled_(std::move(compiled)), anchors_(std::move(anchors)) {}

  /// Null where the compilation does not hold for these values.
  [[nodiscard]] std::shared_ptr<const Instance> at(std::span<const std::int64_t> symbols) const;

 private:
  [[nodiscard]] std::shared_ptr<const Instance> make(std::span<const std::int64_t> symbols) const;

  struct Kept {
    c10::SmallVector<std::int64_t, 4> symbols;
    std::shared_ptr<const Instance> instance;
  };

  compiler::Compilation compiled_;
  std::vector<Anchor> anchors_;
  /// The latest to be used comes first. Guarded by `support::brief_lock` on this object.
  mutable std::vector<Kept> kept_;
};

}  // namespace kiln::runtime
