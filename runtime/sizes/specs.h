#pragma once

#include <ATen/core/TensorBody.h>

#include <span>
#include <vector>

#include "compiler/ir/signature.h"

/// What a trace assumes of tensors: their dtypes, sizes and strides, and which of them are one and the same.
namespace kiln::runtime {

/// A tensor that is not dense has no strides here.
ir::InputSpec spec_of(const at::Tensor& tensor);

bool has_shape(const at::Tensor& tensor, const ir::InputSpec& spec);
bool has_dtypes(std::span<const at::Tensor> tensors, std::span<const ir::InputSpec> specs);
bool has_strides(std::span<const at::Tensor> tensors, std::span<const ir::InputSpec> specs);

/// An id for each input, repeated where the same tensor is passed twice, as in `ir::Trace::inputs`.
std::vector<ir::ValueId> number_inputs(std::span<const at::Tensor> inputs);
/// Whether `number_inputs` would give `ids`.
bool repeats_as(std::span<const at::Tensor> inputs, const std::vector<ir::ValueId>& ids);
/// For each id, the position at which it first occurs.
std::vector<std::size_t> first_positions(const std::vector<ir::ValueId>& ids);

}  // namespace kiln::runtime
