#pragma once

#include <ATen/core/TensorBody.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace kiln::runtime {

/// What the host language knows of its tensors, and their counts of references cannot tell.
struct Census {
  /// Those that no array refers to, such as the tensors of a kept `state_dict()`.
  std::vector<const c10::TensorImpl*> plain;
  /// A tensor for each reference from a module that is written in C++, as TorchScript's are.
  std::vector<const c10::TensorImpl*> in_native_modules;
};

/// Counts the tensors that hold each storage. An array or a DLPack view writes to memory without tripping anything, but
/// it keeps a tensor alive to do so. So a storage is not lent if all its holders are known.
class Holders {
 public:
  /// Known are a call's captures, the tensors of `census`, and what those are views of.
  explicit Holders(std::span<const at::Tensor> captures, const Census& census = {});

  [[nodiscard]] bool are_all_known(const c10::StorageImpl& storage) const;

 private:
  std::unordered_map<const c10::StorageImpl*, std::int64_t> known_;
};

/// While it lives, `Holders` takes one reference to each of `tensors` for kiln's own. So it must end before they do.
class OwnReferences {
 public:
  explicit OwnReferences(std::span<const at::Tensor> tensors);
  OwnReferences(const OwnReferences&) = delete;
  OwnReferences& operator=(const OwnReferences&) = delete;
  ~OwnReferences();

 private:
  std::vector<const c10::TensorImpl*> tensors_;
};

/// While it lives, `Holders` on this thread takes so many more references to a tensor or a storage for kiln's own.
class ThreadsReferences {
 public:
  explicit ThreadsReferences(c10::function_ref<std::int64_t(const void*)> count);
  ThreadsReferences(const ThreadsReferences&) = delete;
  ThreadsReferences& operator=(const ThreadsReferences&) = delete;
  ~ThreadsReferences();

  /// Of all that live on this thread.
  static std::int64_t to(const void* object);

 private:
  c10::function_ref<std::int64_t(const void*)> count_;
  const ThreadsReferences* outer_;
};

/// It takes tens of milliseconds. The host stands still during `use`.
using TensorCensus = void (*)(c10::function_ref<void(const Census&)> use);

/// Null until a host sets it, which it does before any call.
TensorCensus& host_census() noexcept;

}  // namespace kiln::runtime
