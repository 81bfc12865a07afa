#pragma once

#include <ATen/core/TensorBody.h>

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "compiler/ir/recording.h"
#include "runtime/record/findings.h"
#include "runtime/record/tripwire.h"

namespace kiln::record {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

/// The values and storages of a run as it is recorded, and the live tensors that stand for them. It holds tensors only
/// weakly, so a recorded run needs no more memory than an eager one. Its functions throw `Untraceable`.
class ValueTable {
 public:
  /// What is known of an `ir::ObservedStorage` beyond what the compiler needs.
  struct Region {
    const c10::StorageImpl* allocation = nullptr;
    /// Where it starts in the allocation, in bytes.
    std::int64_t start = 0;
    Access access = Access::Read;
    /// It came from `empty` and no op has written to it.
    bool unfilled = false;
  };
  struct Live {
    WeakTensor tensor;
    ir::ValueId value = 0;
  };

  /// The value that `tensor` stands for now.
  [[nodiscard]] std::optional<ir::ValueId> find(const at::Tensor& tensor) const;
  /// A value that has the same elements of the same memory as `tensor`.
  [[nodiscard]] std::optional<ir::ValueId> find_twin(const at::Tensor& tensor) const;
  /// Whether `tensor` lies in memory that an op of the run allocated.
  [[nodiscard]] bool is_computed(const at::Tensor& tensor) const;
  /// Whether `tensor` still has the memory and layout of `value`.
  [[nodiscard]] bool describes(ir::ValueId value, const at::Tensor& tensor) const;

  /// Adds an input or capture, with a storage of its own.
  ir::ValueId add_external(const at::Tensor& tensor);
  /// Adds a result. Where it lies in the memory of one of `sources`, it is a view of the first such.
  ir::ValueId add_result(const at::Tensor& tensor, std::span<const ir::ValueId> sources);

  /// Whether the memory of `tensor`, which is in the table, was handed out for writing since the last `rearm`.
  [[nodiscard]] bool has_tripped(const at::Tensor& tensor) const;
  void rearm(const at::Tensor& tensor);
  /// Sets a tripwire on a tensor that may yet be captured.
  void watch(const at::Tensor& tensor);
  [[nodiscard]] bool watches(const c10::StorageImpl& allocation) const { return tripwires_.contains(&allocation); }
  void remove_tripwires() { tripwires_.clear(); }

  [[nodiscard]] const ir::ObservedValue& operator[](ir::ValueId value) const { return values_[value]; }
  [[nodiscard]] Region& region_of(ir::ValueId value) { return regions_[values_[value].storage]; }
  /// The input or capture that `value` is a view of, or -1.
  [[nodiscard]] ir::ValueId anchor_of(ir::ValueId value) const { return storages_[values_[value].storage].anchor; }
  [[nodiscard]] const std::unordered_map<const c10::TensorImpl*, Live>& live() const { return live_; }

  /// Hands over the values and storages, having joined those of each pair in `overlaps`, which indexes `externals`.
  void export_to(ir::Recording& recording, std::span<const ir::ValueId> externals,
                 std::span<const ir::InputOverlap> overlaps) const;

 private:
  ir::StorageId add_storage(const at::Tensor& tensor, ir::ValueId anchor, std::int64_t start, std::int64_t bytes);
  ir::ValueId add_value(const at::Tensor& tensor, ir::StorageId storage);
  [[nodiscard]] std::optional<ir::ObservedValue> observe(const at::Tensor& tensor, ir::StorageId storage) const;

  std::vector<ir::ObservedValue> values_;
  std::vector<ir::ObservedStorage> storages_;
  std::vector<Region> regions_;
  /// The weak references in these keep the addresses in the table from being reused.
  std::unordered_map<const c10::TensorImpl*, Live> live_;
  std::unordered_map<const c10::StorageImpl*, Tripwire> tripwires_;
  std::unordered_map<const c10::StorageImpl*, ir::StorageId> computed_;
};

}  // namespace kiln::record
