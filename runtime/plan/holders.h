#pragma once

#include <ATen/core/TensorBody.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace kiln::runtime {

/// Counts the tensors that hold each storage. An array or a DLPack view writes to memory without tripping anything, but
/// it keeps a tensor alive to do so. So a storage is not lent if all its holders are known.
class Holders {
 public:
  /// Known are a call's captures, `plain` tensors that no array refers to, and what those are views of.
  explicit Holders(std::span<const at::Tensor> captures, std::span<const c10::TensorImpl* const> plain = {});

  [[nodiscard]] bool are_all_known(const c10::StorageImpl& storage) const;

 private:
  std::unordered_map<const c10::StorageImpl*, std::int64_t> known_;
};

/// While it lives, `Holders` knows these references to tensors as kiln's own. They must stay in place and unchanged.
/// One that is listed several times, here or in other such objects, counts once.
class OwnReferences {
 public:
  explicit OwnReferences(std::vector<const at::Tensor*> references);
  OwnReferences(const OwnReferences&) = delete;
  OwnReferences& operator=(const OwnReferences&) = delete;
  ~OwnReferences();

 private:
  std::vector<const at::Tensor*> references_;
};

/// Finds the host language's plain tensors, such as those of a kept `state_dict()`, which the counts alone cannot tell
/// from an array's. It takes tens of milliseconds. The host stands still during `use`.
using TensorCensus = void (*)(c10::function_ref<void(std::span<const c10::TensorImpl* const>)> use);

/// Null until a host sets it, which it does before any call.
TensorCensus& host_census() noexcept;

}  // namespace kiln::runtime
