#pragma once

#include <ATen/core/TensorBody.h>
#include <ATen/core/ivalue.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/record/tripwire.h"

namespace c10 {
class OperatorHandle;
}

namespace kiln::record {

enum class Level : std::uint8_t {
  /// The ops that the user's code calls, such as `linear`.
  AboveAutograd,
  /// Those that they are made of and that their derivatives call, such as `addmm`.
  BelowAutograd,
};

class OpObserver {
 public:
  virtual ~OpObserver() = default;
  /// A whole op, with its arguments on top of `stack`. `run` replaces them with its results. The ops that it is made
  /// of, and those that the observer calls, are not shown.
  virtual void on_op(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack, c10::function_ref<void()> run) = 0;
};

/// While it lives, shows an observer what the code on this thread does with tensors. A thread has at most one recorder
/// and one follower. Where it has both, the follower runs each op for the recorder.
class Interception {
 public:
  class Recording : public OpObserver, public Tripwire::Listener {
   public:
    /// An `item()` that PyTorch hides from the dispatcher's observers, as in `torch.tensor([a, b])`.
    virtual void on_hidden_item(const at::Tensor& tensor) = 0;
    /// For one below autograd: an op above it, whose parts follow.
    virtual void on_outer_op(const c10::FunctionSchema& schema) = 0;
  };
  struct Observers {
    Recording* recorder = nullptr;
    OpObserver* follower = nullptr;
    bool is_inside_op = false;
    Level level = Level::AboveAutograd;
  };

  /// Hides this thread's ops from its observers for as long as it lives.
  class Pause {
   public:
    Pause();
    ~Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;

   private:
    Observers paused_;
    c10::impl::LocalDispatchKeySet keys_;
  };

  /// Within an observer's function, shows the observers the ops that it calls while this lives.
  class Reentry {
   public:
    Reentry();
    ~Reentry();
    Reentry(const Reentry&) = delete;
    Reentry& operator=(const Reentry&) = delete;
  };

  /// These throw `kiln::Error` where another library has taken the dispatch key.
  Interception(Recording& recorder, Level level);
  explicit Interception(OpObserver& follower);
  ~Interception();
  Interception(const Interception&) = delete;
  Interception& operator=(const Interception&) = delete;

  /// Ops reach kiln while a thread includes this key. Throws as the constructors do.
  static c10::DispatchKey key();
  static bool is_recording();
  /// This thread's, or null.
  static OpObserver* follower();
  static bool is_following() { return follower() != nullptr; }
  /// How many ops the thread's latest recorder has been shown.
  static std::int64_t ops_recorded();
  /// Whether the thread is inside a function of an observer.
  static bool is_inside_op();

 private:
  c10::impl::IncludeDispatchKeyGuard key_;
  std::optional<c10::impl::IncludeDispatchKeyGuard> lower_key_;
  Observers outer_;
  std::uint64_t callback_ = 0;
};

}  // namespace kiln::record
