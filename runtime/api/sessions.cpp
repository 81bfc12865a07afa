#include "runtime/api/sessions.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <string_view>
#include <unordered_map>

#include "runtime/plan/aten_call.h"
#include "runtime/record/op_traits.h"
#include "runtime/support/memory.h"

namespace kiln::runtime {
namespace {

using Rows = std::set<ir::TensorId>;

/// These may return an argument, or a view of one, although their schemas do not say so.
bool hides_an_alias(std::string_view op) {
  constexpr std::array kParts{"dropout", "type_as", "unsafe", "atleast_", "broadcast_tensors", "meshgrid",
                              "einsum",  "sum_to",  "conj",   "to_dense", "cartesian_prod",    "::data"};
  return std::ranges::any_of(kParts, [&](std::string_view part) { return op.find(part) != std::string_view::npos; });
}

bool may_update_statistics(const ir::TraceNode& node) {
  return std::ranges::none_of(node.arguments, [](const ir::NamedArgument& argument) {
    return (argument.name == "training" || argument.name == "use_input_stats") && argument.value == ir::Argument{false};
  });
}

void add_written_rows(const ir::Trace& trace, Rows& written) {
  // For each value, the rows whose memory it may lie in.
  std::vector<Rows> roots(trace.value_count);
  for (const ir::Capture& capture : trace.captures) roots[capture.value] = {capture.tensor};
  for (const ir::TraceNode& node : trace.nodes) {
    const bool is_custom = !node.op.starts_with("aten::");
    Rows viewed;
    const c10::OperatorHandle op = find_op(node.op);
    for (const c10::Argument& formal : op.schema().arguments()) {
      const auto given = std::ranges::find(node.arguments, formal.name(), &ir::NamedArgument::name);
      if (given == node.arguments.end()) continue;
      const bool writes = is_custom || record::is_written(formal) ||
                          (formal.name().starts_with("running_") && may_update_statistics(node));
      ir::for_each_value(given->value, [&](ir::ValueId id) {
        if (writes) written.insert(roots[id].begin(), roots[id].end());
        if (!roots[id].empty() && (formal.alias_info() != nullptr || hides_an_alias(node.op)))
          viewed.insert(roots[id].begin(), roots[id].end());
      });
    }
    for (const ir::Argument& result : node.results)
      ir::for_each_value(result, [&](ir::ValueId id) { roots[id] = viewed; });
  }
}

c10::Storage copy_of_storage(const c10::Storage& storage) {
  const at::Tensor bytes = at::empty({static_cast<std::int64_t>(storage.nbytes())}, at::kByte);
  if (storage.nbytes() != 0) std::memcpy(bytes.mutable_data_ptr(), storage.data(), storage.nbytes());
  return bytes.storage();
}

}  // namespace

void separate_written_tensors(serialize::State& state) {
  const c10::InferenceMode ordinary(false);
  const c10::NoGradGuard no_grad;
  Rows written;
  for (const auto& guarded : state.traces) add_written_rows(guarded->trace, written);
  std::unordered_map<const c10::StorageImpl*, c10::Storage> storages;
  for (const ir::TensorId row : written) {
    const c10::Storage& storage = state.tensors[row].tensor.storage();
    if (!storages.contains(storage.unsafeGetStorageImpl()))
      storages.emplace(storage.unsafeGetStorageImpl(), copy_of_storage(storage));
  }

  // Each source stays alive, so that its address is not reused.
  std::unordered_map<const c10::TensorImpl*, std::pair<at::Tensor, at::Tensor>> copies;
  const auto separate = [&](at::Tensor& tensor) {
    const auto storage = tensor.has_storage() ? storages.find(support::allocation_of(tensor)) : storages.end();
    if (storage == storages.end()) return;
    auto& [source, copy] = copies[tensor.unsafeGetTensorImpl()];
    if (!copy.defined()) {
      source = tensor;
      copy = at::empty({0}, tensor.options());
      copy.set_(storage->second, tensor.storage_offset(), tensor.sizes(), tensor.strides());
      copy.set_requires_grad(tensor.requires_grad());
    }
    tensor = copy;
  };
  for (serialize::TableEntry& row : state.tensors) separate(row.tensor);
  if (state.original) std::ranges::for_each(state.original->tensors, separate);
}

}  // namespace kiln::runtime
