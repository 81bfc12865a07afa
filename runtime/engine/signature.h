#pragma once

#include <ATen/core/TensorBody.h>

#include <span>
#include <string>

#include "compiler/ir/signature.h"
#include "runtime/engine/call.h"

namespace kiln::runtime {

/// A tensor that is not dense has no strides here.
ir::InputSpec spec_of(const at::Tensor& tensor);
ir::Signature signature_of(Call& call);

bool has_shape(const at::Tensor& tensor, const ir::InputSpec& spec);
bool has_shape_and_strides(const at::Tensor& tensor, const ir::InputSpec& spec);

bool has_dtypes(std::span<const at::Tensor> tensors, std::span<const ir::InputSpec> specs);

/// Whether `call` has the signature's modes and arguments, and tensors of its dtypes.
bool fits_but_for_shapes(const ir::Signature& signature, Call& call);
/// Whether the tensors have the trace's sizes too, or sizes within its ranges.
bool fits_but_for_strides(const ir::GuardedTrace& guarded, Call& call);
bool has_strides(std::span<const at::Tensor> tensors, std::span<const ir::InputSpec> specs);

/// The dotted path to each tensor of a tree: "mask", "batch.ids", "0". A tree that is one tensor calls it "0".
std::vector<std::string> leaf_names(const ir::Tree& tree);

/// As Python spells it, with a tensor as "%3".
std::string describe(const ir::Argument& argument, std::span<const ir::Symbol> symbols = {});
/// "batch from 1 to 64".
std::string describe(const ir::Symbol& symbol);
/// An input's dtype and sizes: "float32[batch, 64]".
std::string describe_input(const ir::GuardedTrace& guarded, std::size_t input);
/// For a person: "(x: float32[1, 64], scale=2) in eval mode".
std::string describe(const ir::Signature& signature);
/// The same, with any symbols and their ranges.
std::string describe(const ir::GuardedTrace& guarded);

}  // namespace kiln::runtime
