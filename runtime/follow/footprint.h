#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <span>

namespace kiln::follow {

/// A digest of all the ops of a followed call, which tells whether a stored trace still says what the model does.
struct Footprint {
  /// Of the ops, their scalars, and which result of the call each tensor is.
  std::uint64_t ops = 0;
  /// Of the values that the model read from tensors, which choose among the sides of its value guards.
  std::uint64_t reads = 0;
  /// Each use of a tensor that is neither an input nor a result. These are only compared.
  c10::SmallVector<const c10::TensorImpl*, 16> others;

  void add_op(std::uint64_t word);
  /// Takes all but the tensors in `value`.
  void add_argument(const c10::IValue& value);
  void add_read(const c10::IValue& value);

  /// Forgets those of `others` that a trace does not capture, and which each call therefore makes anew.
  void keep_only(std::span<const at::Tensor> captures);
  [[nodiscard]] bool is_repeated_by(const Footprint& later) const;
};

}  // namespace kiln::follow
