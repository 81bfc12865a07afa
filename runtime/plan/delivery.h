#pragma once

#include <vector>

#include "runtime/plan/executable.h"

namespace kiln::runtime {

/// Hands a finished run to the caller: makes the writes to inputs and state that are still to be made, and its result
/// tensors.
class Delivery {
 public:
  /// `recording` is what was compiled. It can deliver nothing until it has sizes.
  Delivery(const compiler::Compilation& compiled, const ir::Recording& recording, const std::vector<Anchor>& anchors);

  [[nodiscard]] Delivery with_sizes(const SizedRecording& recording) const;

  [[nodiscard]] std::vector<at::Tensor> deliver(const CallArguments& call, const Outputs& outputs) const;

  /// The two halves of `deliver`, for a caller that makes the writes itself.
  [[nodiscard]] std::vector<at::Tensor> results(const CallArguments& call, const Outputs& outputs) const;
  void for_each_write(const CallArguments& call, const Outputs& outputs,
                      c10::function_ref<void(const at::Tensor& from, const at::Tensor& to)> visit) const;

 private:
  struct Write {
    ir::ValueId id = 0;
    Anchor anchor;
    std::size_t output = 0;
    ir::ObservedValue value;
  };
  struct Result {
    enum class Kind : std::uint8_t {
      New,       ///< Lies in output `place`.
      Repeated,  ///< The same object as result `place`.
      Callers,   ///< The anchor itself.
      View,      ///< A view of the anchor's memory.
    };
    Kind kind = Kind::New;
    std::size_t place = 0;
    ir::ValueId id = -1;
    Anchor anchor;
    /// For a view: autograd does not know it as one.
    bool detached = false;
    ir::ObservedValue value;
  };

  static at::Tensor target_of(const Write& write, const CallArguments& call, const Outputs& outputs);

  std::vector<Write> writes_;
  std::vector<Result> results_;
  /// The results after so many are those of a backward pass.
  std::size_t forward_results_;
};

}  // namespace kiln::runtime
