#pragma once

#include <ATen/core/TensorBody.h>
#include <torch/csrc/autograd/edge.h>

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/follow/extents.h"
#include "runtime/support/memory.h"

namespace kiln::follow {

struct KnownOp;

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

using support::allocation_of;
using support::storage_of;

/// Whether it is a parameter, frozen or not, or a view of one. Little else carries autograd's records at inference.
bool is_parameter(const at::TensorBase& tensor);

/// Whether a NumPy array may lie in the storage, beside so many tensors and handles that are known to hold it.
bool is_lent(const c10::Storage& storage, std::size_t known_holders);

/// Whether someone may change its elements without a sign, as through a NumPy array.
bool is_exposed(const at::Tensor& tensor);

/// A segment reads a copy of an exposed tensor. Where that would cost too much, it ends with the op that reads it.
bool is_worth_a_copy(const at::Tensor& exposed);

/// `weight.t()`, which every `torch::nn::Linear` calls, without the four dispatches that cost more than a small product
/// does. Undefined unless it is of a plain matrix of parameters under `no_grad`.
at::Tensor transposed_weight(const at::Tensor& weight);

/// What a segment reads without having computed it.
struct Operands {
  struct Tensor {
    at::Tensor tensor;
    /// Where it lay when it was used. Another thread may assign to its `.data` before the segment is computed.
    c10::Storage storage;
    std::int64_t offset = 0;
    ir::ValueId value = 0;
    const KnownOp* first_user = nullptr;
    const KnownValue* known = nullptr;
    /// The call was given it or has made it, so the next call will have another.
    bool is_fresh = false;
    /// Where its gradient goes, if the ops that use it need one.
    torch::autograd::Edge history;
    std::size_t storage_bytes = storage ? storage.nbytes() : 0;
  };
  struct Number {
    ir::ValueId value = 0;
    /// Of a double or an int64.
    std::int64_t bits = 0;
    bool is_real = false;
  };

  std::vector<Tensor> tensors;
  std::vector<Number> numbers;
  /// With those of the segment's results too.
  Extents extents;

  /// Throws where the storage of one has been shrunk, which gives no sign beforehand.
  void require_their_memory() const;
  /// The tensor of `tensors[position]` as it was when `first_user` read it.
  [[nodiscard]] at::Tensor as_used(std::size_t position) const;
  /// The same elements, in a storage that nobody watches.
  [[nodiscard]] at::Tensor borrowed(std::size_t position) const;
  [[nodiscard]] at::Tensor number_as_tensor(std::size_t position) const;
};

/// Makes the numbers constants of the trace.
void fix_numbers(ir::Trace& trace, std::span<const Operands::Number> numbers);

}  // namespace kiln::follow
