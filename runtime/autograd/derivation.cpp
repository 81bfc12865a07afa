#include "runtime/autograd/derivation.h"

#include <c10/util/hash.h>

#include <algorithm>
#include <set>
#include <utility>

#include "compiler/decompose/geometry.h"
#include "compiler/ir/open_sizes.h"

namespace kiln::runtime {
namespace {

std::vector<ir::ValueId> source_values(const ir::Trace& trace) {
  std::vector<ir::ValueId> values = trace.inputs;
  for (const ir::Capture& capture : trace.captures) values.push_back(capture.value);
  return values;
}

void find_last_nodes(const ir::Recording& recording, std::vector<Derivation::Output>& outputs) {
  std::vector<std::size_t> defined(recording.values.size());
  std::vector<std::size_t> written(recording.storages.size());
  for (std::size_t n = 0; n < recording.nodes.size(); ++n) {
    for (const ir::Argument& result : recording.trace.nodes[n].results)
      for_each_value(result, [&](ir::ValueId id) { defined[id] = n; });
    for (const ir::ValueId id : recording.nodes[n].writes) written[recording.values[id].storage] = n;
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const ir::ValueId id = recording.trace.outputs[i];
    outputs[i].last_node = std::max(defined[id], written[recording.values[id].storage]);
  }
}

void find_upstream(const ir::Recording& recording, std::vector<Derivation::Output>& outputs) {
  // By value, and by storage for what was written into it: the nearest outputs that it is computed from.
  std::vector<std::set<std::size_t>> of_value(recording.values.size());
  std::vector<std::set<std::size_t>> of_storage(recording.storages.size());
  std::vector<bool> is_output(recording.values.size());
  const auto add_nearest = [&](ir::ValueId id, std::set<std::size_t>& to) {
    to.insert(of_value[id].begin(), of_value[id].end());
    const std::set<std::size_t>& written = of_storage[recording.values[id].storage];
    if (!is_output[id]) to.insert(written.begin(), written.end());
  };
  for (std::size_t n = 0; n < recording.nodes.size(); ++n) {
    const ir::TraceNode& node = recording.trace.nodes[n];
    std::set<std::size_t> nearest;
    for (const ir::NamedArgument& argument : node.arguments) {
      if (node.grad_enabled && node.op != "aten::detach")
        for_each_value(argument.value, [&](ir::ValueId id) { add_nearest(id, nearest); });
    }
    for (const ir::Argument& result : node.results)
      for_each_value(result, [&](ir::ValueId id) { of_value[id] = nearest; });
    for (const ir::ValueId id : recording.nodes[n].writes) of_storage[recording.values[id].storage] = nearest;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const ir::ValueId id = recording.trace.outputs[i];
      if (!outputs[i].has_history || outputs[i].last_node != n || is_output[id]) continue;
      std::set<std::size_t> upstream;
      add_nearest(id, upstream);
      outputs[i].upstream.assign(upstream.begin(), upstream.end());
      of_value[id] = {i};
      is_output[id] = true;
    }
  }
}

void find_reads(const ir::Recording& recording, std::vector<Derivation::Output>& outputs) {
  const std::vector<ir::ValueId> sources = source_values(recording.trace);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].has_history) continue;
    std::vector<bool> is_read(recording.storages.size());
    const auto read = [&](ir::ValueId id) { is_read[recording.values[id].storage] = true; };
    read(recording.trace.outputs[i]);
    for (std::size_t n = recording.nodes.size(); n-- > 0;) {
      bool matters = false;
      const auto note = [&](ir::ValueId id) { matters |= is_read[recording.values[id].storage]; };
      std::ranges::for_each(recording.nodes[n].writes, note);
      for (const ir::Argument& result : recording.trace.nodes[n].results) for_each_value(result, note);
      if (!matters) continue;
      for (const ir::NamedArgument& argument : recording.trace.nodes[n].arguments) for_each_value(argument.value, read);
    }
    for (const ir::ValueId source : sources) outputs[i].reads.push_back(is_read[recording.values[source].storage]);
  }
}

}  // namespace

Derivation::Derivation(const ir::Recording& recording, std::vector<Source> given_sources,
                       std::vector<Output> given_outputs)
    : sources(std::move(given_sources)),
      outputs(std::move(given_outputs)),
      is_random(std::ranges::any_of(recording.nodes, &ir::ObservedNode::random)) {
  const std::set<ir::StorageId> written = decompose::written_storages(recording);
  const std::vector<ir::ValueId> values = source_values(recording.trace);
  for (std::size_t i = 0; i < sources.size(); ++i) {
    sources[i].is_written = written.contains(recording.values[values[i]].storage);
    digest = c10::hash_combine(digest, sources[i].needs_gradient ? 1 : 0);
    // Layers of different widths are not one that varies.
    for (const std::int64_t size : recording.values[values[i]].layout.sizes)
      digest = c10::hash_combine(digest, sources[i].is_capture ? size : 0);
  }
  for (const ir::TraceNode& node : recording.trace.nodes) digest = c10::hash_combine(digest, c10::get_hash(node.op));
  for (const ir::ValueId output : recording.trace.outputs) digest = c10::hash_combine(digest, output);
  find_last_nodes(recording, outputs);
  find_upstream(recording, outputs);
  find_reads(recording, outputs);
}

bool Derivation::has_chained_outputs() const {
  return std::ranges::any_of(outputs, [](const Output& output) { return !output.upstream.empty(); });
}

ir::Trace with_sources_as_inputs(const ir::Trace& trace, std::span<const std::int64_t> symbols) {
  ir::Trace plain{.inputs = source_values(trace), .outputs = trace.outputs, .value_count = trace.value_count};
  for (const ir::TraceNode& node : trace.nodes) plain.nodes.push_back(ir::specialize(node, symbols).value());
  return plain;
}

}  // namespace kiln::runtime
