#pragma once

#include <ATen/core/TensorBody.h>

#include <atomic>
#include <memory>
#include <typeinfo>

#include "compiler/ir/recording.h"

namespace kiln::follow {

class Segment;

/// The result of an op in a segment. It has eager's sizes, strides, aliasing and version from the start, and has its
/// elements computed when anything reaches for them.
///
/// Every way to a tensor's memory, `const_data_ptr` too, passes through one of the functions that this overrides.
class Deferred final : public c10::TensorImpl {
 public:
  /// Where the segment knows it: as which value, and in which of its results' storages.
  struct Place {
    ir::ValueId value = 0;
    std::int32_t cell = 0;
  };

  /// A view takes its dispatch keys from `base`, and the caller gives it the base's version counter.
  Deferred(c10::Storage storage, ir::DType dtype, const ir::Layout& layout, std::shared_ptr<Segment> segment,
           Place place);
  Deferred(const at::Tensor& base, const ir::Layout& layout, std::shared_ptr<Segment> segment, Place place);

  /// Null for any other tensor.
  static Deferred* of(const at::TensorBase& tensor) {
    c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    return &typeid(*impl) == &typeid(Deferred) ? static_cast<Deferred*>(impl) : nullptr;
  }

  [[nodiscard]] Segment& segment() const { return *segment_; }
  /// Ends the segment if it is still open, and sees that the elements are there.
  void demand() const;

  [[nodiscard]] bool has_storage() const override;
  [[nodiscard]] const c10::Storage& storage() const override;
  [[nodiscard]] c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                                       bool allow_metadata_change) const override;
  [[nodiscard]] c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                                       bool allow_metadata_change) const override;
  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& other) override;

  /// These belong to the thread that follows the segment.
  Place place;
  /// Among the segment's taps, or -1.
  std::int32_t tap = -1;
  /// How many ops the call had run before the one that made it.
  std::int64_t made_after = 0;

 private:
  void on_access() const;

  std::shared_ptr<Segment> segment_;
  mutable std::atomic<bool> is_ready_ = false;
};

}  // namespace kiln::follow
