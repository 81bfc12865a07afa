#pragma once

#include <ATen/core/TensorBody.h>
#include <kiln/compiled.h>
#include <kiln/export.h>

#include <memory>
#include <vector>

namespace kiln {

/// A call whose inputs and outputs are tensors that you own. Write to the inputs, `run` it, and read the outputs. One
/// thread at a time may use it.
class KILN_API BoundCall {
 public:
  /// The tensors are in the order of `CompiledImpl::run`. It warms the model up for these inputs. Where the outputs
  /// lack the results' number, dtypes or sizes, this or the first run throws `InputMismatch`.
  BoundCall(Compiled model, std::vector<at::Tensor> inputs, std::vector<at::Tensor> outputs);
  ~BoundCall();
  BoundCall(BoundCall&&) noexcept;
  BoundCall& operator=(BoundCall&&) noexcept;

  /// Does what `CompiledImpl::run` does under `no_grad`, and leaves the results in the outputs.
  void run();

  /// Whether `run` takes no lock, allocates nothing and makes no system call, for as long as nothing but calls changes
  /// the model. A run that meets an error, or another side of a branch on values, is an ordinary call.
  [[nodiscard]] bool is_real_time() const;

 private:
  class Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace kiln
