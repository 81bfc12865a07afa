#pragma once

#include <vector>

#include "runtime/plan/executable.h"

namespace kiln::runtime {

/// Hands a finished run to the caller: makes the writes to inputs and state that are still to be made, and its result
/// tensors.
class Delivery {
 public:
  /// `output_storages` is beside the outputs of the executable that will be run.
  Delivery(const ir::Recording& recording, const std::vector<Anchor>& anchors,
           const std::vector<ir::StorageId>& output_storages);

  [[nodiscard]] std::vector<at::Tensor> deliver(const CallArguments& call, const Outputs& outputs) const;

 private:
  struct Write {
    ir::ObservedValue value;
    Anchor anchor;
    std::size_t output = 0;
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
    ir::ObservedValue value;
    Anchor anchor;
    /// For a view: autograd does not know it as one.
    bool detached = false;
  };

  std::vector<Write> writes_;
  std::vector<Result> results_;
};

}  // namespace kiln::runtime
