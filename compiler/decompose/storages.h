#pragma once

#include <optional>
#include <vector>

#include "compiler/decompose/geometry.h"
#include "compiler/ir/recording.h"
#include "compiler/ir/value.h"

namespace kiln::decompose {

/// What each storage of a recording holds, at one point of its trace.
class Storages {
 public:
  Storages(ir::Graph& graph, const ir::Recording& recording, const Geometry& geometry,
           const std::vector<bool>& foldable, const std::vector<ir::Encoding>& encodings);

  [[nodiscard]] const Geometry& geometry() const { return geometry_; }
  [[nodiscard]] bool exists(ir::StorageId id) const { return contents_[id].has_value(); }
  /// The array whose row-major order is the storage's order in eager's memory.
  [[nodiscard]] ir::Value contents(ir::StorageId id) const;
  [[nodiscard]] ir::Value contents_as(ir::StorageId id, ir::DType dtype) const;
  void set_contents(ir::StorageId id, ir::Value contents) { contents_[id] = contents; }

  [[nodiscard]] bool is_weight(ir::StorageId id) const { return foldable_[id]; }
  /// How many arguments and outputs of the whole trace lie in the storage.
  [[nodiscard]] int mentions(ir::StorageId id) const { return mentions_[id]; }

  /// Whether kernels can read and write the tensor.
  [[nodiscard]] bool is_plain(ir::ValueId id) const;
  [[nodiscard]] ir::Value read(ir::ValueId id) const;
  void write(ir::ValueId id, ir::Value value);
  /// A copy that the trace made of a small part of this storage is still a view of its contents. Gives each such copy
  /// memory of its own, so that it does not keep the storage from being written in place.
  void copy_out_parts_of(ir::StorageId id);

  /// The shape of a flat array of `dtype` as long as the storage.
  [[nodiscard]] ir::Sizes flat_shape(ir::StorageId id, ir::DType dtype) const;

 private:
  ir::Graph& graph_;
  const ir::Recording& recording_;
  const Geometry& geometry_;
  std::vector<std::optional<ir::Value>> contents_;
  std::vector<bool> foldable_;
  std::vector<int> mentions_;
};

}  // namespace kiln::decompose
