#pragma once

#include <ATen/core/TensorBody.h>
#include <ATen/core/ivalue.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <vector>

#include "runtime/record/tripwire.h"

namespace c10 {
class OperatorHandle;
}

namespace kiln::record {

/// While it lives, shows an observer what the code on this thread does with tensors. A thread has at most one.
class Interception {
 public:
  class Observer : public Tripwire::Listener {
   public:
    /// A whole op, with its arguments on top of `stack`. `run` replaces them with its results. The ops that it is made
    /// of, and those that the observer calls, are not shown.
    virtual void on_op(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack,
                       c10::function_ref<void()> run) = 0;
    /// An `item()` that PyTorch hides from the dispatcher's observers, as in `torch.tensor([a, b])`.
    virtual void on_hidden_item(const at::Tensor& tensor) = 0;
  };

  /// Throws `kiln::Error` where another library has taken the dispatch key.
  explicit Interception(Observer& observer);
  ~Interception();
  Interception(const Interception&) = delete;
  Interception& operator=(const Interception&) = delete;

  /// Ops reach kiln while a thread includes this key. Throws as the constructor does.
  static c10::DispatchKey key();
  static bool is_active();
  /// Whether the thread is inside one of the observer's two functions.
  static bool is_inside_op();

 private:
  c10::impl::IncludeDispatchKeyGuard key_;
  std::uint64_t callback_ = 0;
};

}  // namespace kiln::record
