#pragma once

#include <memory>
#include <span>
#include <vector>

#include "compiler/decompose/geometry.h"
#include "runtime/plan/delivery.h"

namespace kiln::runtime {

/// All that a plan needs to run at one set of sizes.
struct Instance {
  Executable executable;
  Delivery delivery;
  std::vector<ir::Layout> inputs;
};

/// A compiled program whose sizes may be formulas.
struct Blueprint {
  /// Null for a plan of one set of sizes.
  std::unique_ptr<const ir::Symbols> symbols;
  decompose::Geometry geometry;
  std::vector<Anchor> anchors;
  std::vector<ir::StorageId> output_storages;
  /// Without its kernels, which are in `code`.
  lower::Program program;
  std::vector<codegen::MachineCode> code;

  /// `program` and `recording` have constant sizes.
  [[nodiscard]] Instance instance(lower::Program program, const ir::Recording& recording) const;
};

/// Makes instances of a blueprint as sizes come, and keeps the latest. That takes arithmetic, and no compiling.
class Instances {
 public:
  /// `recording` is the one that `decompose::generalize` left.
  Instances(Blueprint blueprint, ir::Recording recording)
      : blueprint_(std::move(blueprint)), recording_(std::move(recording)) {}

  /// Null where the blueprint does not hold for these values.
  [[nodiscard]] std::shared_ptr<const Instance> at(std::span<const std::int64_t> symbols) const;

 private:
  [[nodiscard]] std::shared_ptr<const Instance> make(std::span<const std::int64_t> symbols) const;

  struct Kept {
    c10::SmallVector<std::int64_t, 4> symbols;
    std::shared_ptr<const Instance> instance;
  };

  Blueprint blueprint_;
  ir::Recording recording_;
  /// The latest to be used comes first. Guarded by `support::brief_lock` on this object.
  mutable std::vector<Kept> kept_;
};

}  // namespace kiln::runtime
