#include "runtime/plan/delivery.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <map>
#include <utility>

#include "runtime/plan/tensors.h"
#include "runtime/plan/thread_limit.h"

namespace kiln::runtime {
namespace {

constexpr std::size_t kBytesWorthADispatch = 1 << 16;

/// By value: whether it came of a `detach`.
std::vector<bool> find_detached(const ir::Trace& trace) {
  std::vector<bool> detached(trace.value_count);
  for (const ir::TraceNode& node : trace.nodes) {
    bool is_detached = node.op == "aten::detach";
    if (!node.arguments.empty())
      ir::for_each_value(node.arguments[0].value, [&](ir::ValueId id) { is_detached |= detached[id]; });
    for (const ir::Argument& result : node.results)
      ir::for_each_value(result, [&](ir::ValueId id) { detached[id] = is_detached; });
  }
  return detached;
}

at::Tensor view_of(const at::Tensor& base, const Anchor& anchor, const ir::ObservedValue& value, bool detached) {
  const std::int64_t first =
      (base.storage_offset() * base.element_size() - anchor.byte_offset) / ir::size_of(value.dtype);
  const bool same_kind = base.scalar_type() == static_cast<c10::ScalarType>(value.dtype) &&
                         base.is_conj() == value.conjugated && base.is_neg() == value.negated;
  if (!same_kind) return tensor_in(base.storage(), value, first);
  return (detached ? base.detach() : base)
      .as_strided(value.layout.sizes, value.layout.strides, first + value.layout.offset);
}

}  // namespace

Delivery::Delivery(const compiler::Compilation& compiled, const ir::Recording& recording,
                   const std::vector<Anchor>& anchors)
    : forward_results_(recording.backward ? recording.backward->output : recording.trace.outputs.size()) {
  std::map<ir::StorageId, std::size_t> output_of;
  for (const ir::StorageId storage : compiled.output_storages) output_of.emplace(storage, output_of.size());

  // Only what the trace wrote is written back: the gaps in a strided tensor may be in use by another thread.
  std::map<ir::StorageId, std::vector<ir::ValueId>> written;
  const auto note_write = [&](ir::ValueId id) {
    const ir::StorageId storage = recording.values[id].storage;
    if (recording.storages[storage].anchor < 0) return;
    const lower::Program& program = compiled.main.program;
    const std::size_t output = output_of.at(storage);
    if (program.buffers[program.outputs[output]].kind == lower::Buffer::Kind::Written) return;
    const auto is_same = [&](ir::ValueId other) {
      return recording.values[other].dtype == recording.values[id].dtype &&
             compiled.geometry.values[other] == compiled.geometry.values[id];
    };
    if (std::ranges::any_of(written[storage], is_same)) return;
    written[storage].push_back(id);
    writes_.push_back({id, anchors[storage], output});
  };
  for (const ir::ObservedNode& node : recording.nodes) std::ranges::for_each(node.writes, note_write);

  const ir::Trace& trace = recording.trace;
  const std::vector<bool> detached = find_detached(trace);
  std::map<ir::ValueId, Result> known;
  for (std::size_t i = 0; i < trace.inputs.size(); ++i)
    known[trace.inputs[i]] = {.kind = Result::Kind::Callers, .anchor = {true, i}};
  for (std::size_t i = 0; i < trace.captures.size(); ++i) {
    known[trace.captures[i].value] = {.kind = Result::Kind::Callers, .anchor = {false, i}};
  }
  for (const ir::ValueId id : trace.outputs) {
    const ir::ObservedValue& value = recording.values[id];
    const auto [entry, is_new] = known.try_emplace(id, Result{Result::Kind::Repeated, results_.size()});
    if (!is_new) {
      results_.push_back(entry->second);
    } else if (recording.storages[value.storage].anchor >= 0) {
      results_.push_back({Result::Kind::View, 0, id, anchors[value.storage], detached[id]});
    } else {
      results_.push_back({Result::Kind::New, output_of.at(value.storage), id});
    }
  }
}

Delivery Delivery::with_sizes(const SizedRecording& recording) const {
  Delivery sized = *this;
  for (Result& result : sized.results_) {
    if (result.id >= 0) result.value = recording.value(result.id);
  }
  for (Write& write : sized.writes_) {
    ir::ObservedValue value = recording.value(write.id);
    for (std::size_t d = 0; d < value.layout.sizes.size(); ++d) {
      if (value.layout.strides[d] == 0) value.layout.sizes[d] = std::min<std::int64_t>(value.layout.sizes[d], 1);
    }
    write.value = {value.dtype, std::move(value.layout), value.storage};
  }
  return sized;
}

std::vector<at::Tensor> Delivery::results(const CallArguments& call, const Outputs& outputs) const {
  std::vector<at::Tensor> tensors;
  const std::span<const Result> all = results_;
  const std::span<const Result> wanted = call.is_backward ? all.subspan(forward_results_) : all.first(forward_results_);
  tensors.reserve(wanted.size());
  for (const Result& result : wanted) {
    switch (result.kind) {
      case Result::Kind::New:
        tensors.push_back(tensor_in(outputs[result.place], result.value));
        break;
      case Result::Kind::Repeated:
        tensors.push_back(tensors[result.place]);
        break;
      case Result::Kind::Callers:
        tensors.push_back(call.tensor(result.anchor));
        break;
      case Result::Kind::View:
        tensors.push_back(view_of(call.tensor(result.anchor), result.anchor, result.value, result.detached));
        break;
    }
  }
  return tensors;
}

at::Tensor Delivery::target_of(const Write& write, const CallArguments& call, const Outputs& outputs) {
  char* first = static_cast<char*>(call.tensor(write.anchor).mutable_data_ptr()) - write.anchor.byte_offset;
  return tensor_in(borrow_storage(first, static_cast<std::int64_t>(outputs[write.output].nbytes())), write.value);
}

void Delivery::for_each_write(const CallArguments& call, const Outputs& outputs,
                              c10::function_ref<void(const at::Tensor&, const at::Tensor&)> visit) const {
  for (const Write& write : writes_)
    visit(tensor_in(outputs[write.output], write.value), target_of(write, call, outputs));
}

std::vector<at::Tensor> Delivery::deliver(const CallArguments& call, const Outputs& outputs) const {
  std::vector<at::Tensor> tensors = results(call, outputs);
  if (call.is_backward) return tensors;
  // Last, so that nothing is written if making the results fails. Version counters are the engine's to move.
  for (const Write& write : writes_) {
    const c10::Storage& contents = outputs[write.output];
    char* first = static_cast<char*>(call.tensor(write.anchor).mutable_data_ptr()) - write.anchor.byte_offset;
    if (contents.nbytes() <= kBytesWorthADispatch &&
        std::cmp_equal(ir::element_count(write.value.layout.sizes) * size_of(write.value.dtype), contents.nbytes())) {
      std::copy_n(static_cast<const char*>(contents.data()), contents.nbytes(), first);
      continue;
    }
    const ThreadLimit limit(call.threads);
    target_of(write, call, outputs).copy_(tensor_in(contents, write.value));
  }
  return tensors;
}

}  // namespace kiln::runtime
