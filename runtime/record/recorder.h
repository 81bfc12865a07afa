#pragma once

#include <ATen/core/TensorBody.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "runtime/record/findings.h"
#include "runtime/record/interception.h"

namespace kiln::record {

class UndoLog;

/// Records the ATen calls of one run on this thread. The run is always eager's own: where it cannot be traced, the
/// recorder notes why and lets it go on.
class Recorder {
 public:
  struct Settings {
    /// The model's parameters and buffers.
    std::span<const at::Tensor> state;
    /// The user's line that is running now, for a refusal.
    std::function<std::string()> location;
    /// Is told of each op, where the run is to be taken back.
    UndoLog* undo = nullptr;
    /// Below autograd, the run may go backward too. Its trace can then be compiled, but neither differentiated nor
    /// saved.
    Level level = Level::AboveAutograd;
  };
  struct Audit {
    /// Autograd still holds the run's temporaries.
    bool history_alive = false;
    /// Refuse a run that stored a tensor. The caller holds each input and output just once.
    bool escapes = false;
  };

  /// The spans outlive the recorder.
  Recorder(std::span<const at::Tensor> inputs, Settings settings);
  ~Recorder();
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  /// Call it once, and not while `is_recording()`. What `model` throws passes through.
  void run(c10::function_ref<void()> model);
  /// These three may be called within `run`. This one says that what follows is no work of the model's.
  void note_return();
  /// Gives the tensor its value now, as an op that used it would.
  void introduce(const at::Tensor& tensor);
  [[nodiscard]] std::size_t node_count() const;
  Findings finish(std::span<const at::Tensor> outputs);
  /// Refuses `findings` where the tensors that outlive the run show that it did something unseen.
  void audit(Findings& findings, std::span<const at::Tensor> outputs, Audit audit) const;

  /// How many references it has to a `TensorImpl`, with those in its `state`.
  [[nodiscard]] std::int64_t references_to(const void* tensor) const;

  static bool is_recording();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kiln::record
