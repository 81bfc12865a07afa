#pragma once

#include <ATen/core/TensorBody.h>

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "compiler/ir/signature.h"

namespace kiln::runtime {

/// The argument structures of loaded traces. C++ passes only tensors, so a call must be matched to one of them.
class Forms {
 public:
  struct Form {
    std::shared_ptr<const ir::GuardedTrace> guarded;
    std::vector<std::string> names;
    [[nodiscard]] const ir::Tree& arguments() const { return guarded->signature.arguments; }
  };

  Forms() = default;
  explicit Forms(const std::vector<std::shared_ptr<const ir::GuardedTrace>>& traces);

  /// The structure that positional `inputs` stand for, or null where none takes that many. Throws `InputMismatch` where
  /// several fit equally well.
  [[nodiscard]] const ir::Tree* for_positions(std::span<const at::Tensor> inputs,
                                              const std::vector<bool>& training) const;
  /// Also puts the inputs in order, into `ordered`. Throws `InputMismatch` where no structure has those names.
  [[nodiscard]] const ir::Tree* for_names(const std::map<std::string, at::Tensor>& inputs,
                                          const std::vector<bool>& training, std::vector<at::Tensor>& ordered) const;

 private:
  std::vector<Form> forms_;
  /// As is usual, all traces have one structure.
  bool is_uniform_ = true;
};

}  // namespace kiln::runtime
