#include <map>
#include <set>

#include "runtime/sizes/describe.h"
#include "runtime/support/decimals.h"
#include "serialize/allowlist.h"
#include "serialize/appendix.h"
#include "serialize/file.h"
#include "serialize/program/spelling.h"
#include "tools/commands.h"
#include "tools/output.h"
#include "tools/saved_model.h"
#include "tools/trace_text.h"

namespace kiln::tools {
namespace {

using nlohmann::json;
using serialize::State;

std::map<std::string, std::size_t> count_ops(const ir::Trace& trace) {
  std::map<std::string, std::size_t> counts;
  for (const ir::TraceNode& node : trace.nodes) ++counts[node.op];
  return counts;
}

/// Tied weights and views count once.
std::size_t count_weight_bytes(const State& state) {
  std::set<const c10::StorageImpl*> seen;
  std::size_t bytes = 0;
  for (const serialize::TableEntry& entry : state.tensors) {
    if (seen.insert(entry.tensor.storage().unsafeGetStorageImpl()).second) bytes += entry.tensor.storage().nbytes();
  }
  return bytes;
}

std::string_view kind_name(const serialize::TableEntry& entry) {
  return serialize::spelling::kTableKinds.at(static_cast<std::size_t>(entry.kind));
}

json trace_summary(const ir::GuardedTrace& guarded) {
  const ir::Trace& trace = guarded.trace;
  json inputs = json::array();
  for (const std::string& name : runtime::leaf_names(guarded.signature.arguments)) {
    const ir::InputSpec& spec = guarded.signature.inputs[inputs.size()];
    inputs.push_back(
        {{"name", name}, {"dtype", ir::name_of(spec.dtype)}, {"sizes", spec.sizes}, {"strides", spec.strides}});
    if (trace.symbols.empty()) continue;
    for (const ir::Expression& size : trace.sizes[trace.inputs[inputs.size() - 1]]) {
      inputs.back()["dynamic_sizes"].push_back(ir::spell(size, trace.symbols));
    }
  }
  json ranges = json::array();
  for (const ir::Symbol& symbol : trace.symbols) {
    ranges.push_back({{"name", symbol.name}, {"min", symbol.lowest}, {"max", symbol.highest}});
  }
  return {{"signature", runtime::describe(guarded)},
          {"method", guarded.method.empty() ? "forward" : guarded.method},
          {"inputs", inputs},
          {"ranges", ranges},
          {"outputs", runtime::leaf_names(guarded.results)},
          {"differentiable", guarded.differentiable},
          {"ops", count_ops(guarded.trace)}};
}

json file_summary(const State& state) {
  json traces = json::array();
  for (const auto& trace : state.traces) traces.push_back(trace_summary(*trace));
  json weights = json::array();
  for (const serialize::TableEntry& entry : state.tensors) {
    weights.push_back({{"name", entry.name},
                       {"kind", kind_name(entry)},
                       {"dtype", ir::name_of(static_cast<ir::DType>(entry.tensor.scalar_type()))},
                       {"sizes", entry.tensor.sizes().vec()}});
  }
  return {{"name", state.name},
          {"format", serialize::format_of(state)},
          {"written_by", {{"kiln", state.written_by.kiln}, {"torch", state.written_by.torch}}},
          {"has_original", !serialize::split_original(state.original).pickle.empty()},
          {"ops_off_allowlist", serialize::ops_off_default_allowlist(state)},
          {"traces", traces},
          {"weights", weights},
          {"weight_bytes", count_weight_bytes(state)}};
}

void print_traces(const State& state) {
  print_line(state.traces.empty() ? "traces: none, so only its original can run" : "");
  for (std::size_t index = 0; index < state.traces.size(); ++index) {
    const ir::GuardedTrace& guarded = *state.traces[index];
    print_line("trace ", index, ": ", runtime::describe(guarded));
    print_line("  inputs: " + listed(runtime::leaf_names(guarded.signature.arguments)));
    print_line("  outputs: " + listed(runtime::leaf_names(guarded.results)));
    for (const auto& [op, count] : count_ops(guarded.trace)) {
      print_line(runtime::with_decimals(count, 0, 7), " ", op,
                 serialize::is_allowed_op(op) ? "" : " (not on the allowlist)");
    }
  }
}

void print_summary(const State& state) {
  print_line(state.name, ": format ", serialize::format_of(state), ", written by kiln ", state.written_by.kiln,
             " on PyTorch ", state.written_by.torch);
  const std::size_t pickled = serialize::split_original(state.original).pickle.size();
  print_line(pickled > 0 ? c10::str("original: a Python pickle of ", pickled, " bytes, not opened") : "original: none");
  print_traces(state);
  print_line("");
  print_line("weights: ", state.tensors.size(), " tensors, ", count_weight_bytes(state), " bytes");
  for (const serialize::TableEntry& entry : state.tensors) {
    print_line("  ", entry.name, ": ", describe_tensor(entry.tensor), ", ", kind_name(entry));
  }
}

}  // namespace

void inspect(const InspectOptions& options) {
  using Form = InspectOptions::Form;
  // Mapped, so that the weights of a large file are never read. No op runs, so any may be named.
  const State state = serialize::load(
      options.file, {.backing = serialize::Backing::File, .unlisted_ops = serialize::UnlistedOps::Accept});
  if (options.form == Form::Summary) {
    print_summary(state);
  } else if (options.form == Form::Json) {
    print_json(file_summary(state));
  } else {
    for (const std::size_t index : traces_to_consider(state, options.trace)) {
      std::cout << (options.form == Form::Text ? trace_as_text(state, index) : trace_as_graphviz(state, index));
    }
  }
}

}  // namespace kiln::tools
