#pragma once

#include <ATen/core/TensorBody.h>

#include <span>
#include <string>

#include "compiler/ir/signature.h"
#include "runtime/call.h"

namespace kiln::runtime {

/// A tensor that is not dense has no strides here.
ir::InputSpec spec_of(const at::Tensor& tensor);
ir::Signature signature_of(Call& call);

bool has_shape(const at::Tensor& tensor, const ir::InputSpec& spec);
bool has_shape_and_strides(const at::Tensor& tensor, const ir::InputSpec& spec);

/// Whether `call` has the signature's modes and arguments, and tensors of its dtypes and sizes.
bool fits_but_for_strides(const ir::Signature& signature, Call& call);
bool has_strides(std::span<const at::Tensor> tensors, std::span<const ir::InputSpec> specs);

/// As Python spells it, with a tensor as "%3".
std::string describe(const ir::Argument& argument);
/// For a person: "(x: float32[1, 64], scale=2) in eval mode".
std::string describe(const ir::Signature& signature);

}  // namespace kiln::runtime
