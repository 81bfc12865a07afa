#include "runtime/sizes/specs.h"

#include <algorithm>
#include <unordered_map>

namespace kiln::runtime {

ir::InputSpec spec_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  ir::InputSpec spec{static_cast<ir::DType>(tensor.scalar_type()), {}, {}};
  if (tensor.is_nested()) return spec;
  spec.sizes = tensor.sizes().vec();
  if (tensor.layout() == c10::kStrided) spec.strides = tensor.strides().vec();
  return spec;
}

bool has_shape(const at::Tensor& tensor, const ir::InputSpec& spec) {
  return tensor.defined() && tensor.scalar_type() == static_cast<c10::ScalarType>(spec.dtype) && !tensor.is_nested() &&
         tensor.layout() == c10::kStrided && tensor.sizes() == spec.sizes;
}

bool has_dtypes(std::span<const at::Tensor> tensors, std::span<const ir::InputSpec> specs) {
  return std::ranges::equal(tensors, specs, [](const at::Tensor& tensor, const ir::InputSpec& spec) {
    return tensor.defined() && tensor.scalar_type() == static_cast<c10::ScalarType>(spec.dtype);
  });
}

bool has_strides(std::span<const at::Tensor> tensors, std::span<const ir::InputSpec> specs) {
  return std::ranges::equal(tensors, specs, [](const at::Tensor& tensor, const ir::InputSpec& spec) {
    return tensor.strides() == spec.strides;
  });
}

std::vector<ir::ValueId> number_inputs(std::span<const at::Tensor> inputs) {
  std::unordered_map<const c10::TensorImpl*, ir::ValueId> known;
  std::vector<ir::ValueId> ids;
  ids.reserve(inputs.size());
  for (const at::Tensor& input : inputs) {
    ids.push_back(known.try_emplace(input.unsafeGetTensorImpl(), std::ssize(known)).first->second);
  }
  return ids;
}

std::vector<std::size_t> first_positions(const std::vector<ir::ValueId>& ids) {
  std::unordered_map<ir::ValueId, std::size_t> known;
  std::vector<std::size_t> positions;
  positions.reserve(ids.size());
  for (const ir::ValueId id : ids) positions.push_back(known.try_emplace(id, positions.size()).first->second);
  return positions;
}

bool repeats_as(std::span<const at::Tensor> inputs, const std::vector<ir::ValueId>& ids) {
  // Comparing each pair needs no memory, which matters for the usual few.
  constexpr std::size_t kFewInputs = 16;
  if (inputs.size() > kFewInputs || inputs.size() != ids.size()) return number_inputs(inputs) == ids;
  for (std::size_t later = 1; later < inputs.size(); ++later) {
    for (std::size_t earlier = 0; earlier < later; ++earlier) {
      if (inputs[earlier].is_same(inputs[later]) != (ids[earlier] == ids[later])) return false;
    }
  }
  return true;
}

}  // namespace kiln::runtime
