#include "runtime/api/saved_state.h"

#include <algorithm>
#include <array>
#include <unordered_map>
#include <unordered_set>

#include "compiler/ir/identical.h"
#include "runtime/sizes/describe.h"
#include "runtime/sizes/ranges.h"
#include "serialize/allowlist.h"
#include "serialize/support/limits.h"

namespace kiln::runtime {
namespace {

using serialize::TableEntry;
using TracePtr = std::shared_ptr<const ir::GuardedTrace>;

static_assert(serialize::limits::kSymbols <= RangeFit::kMostSymbols);

using KindPair = std::pair<Weight::Kind, TableEntry::Kind>;
constexpr std::array<KindPair, 3> kKinds{{{Weight::Kind::Parameter, TableEntry::Kind::Parameter},
                                          {Weight::Kind::Buffer, TableEntry::Kind::Buffer},
                                          {Weight::Kind::NonPersistentBuffer, TableEntry::Kind::NonPersistentBuffer}}};

/// Gives each constant a row after the table's own, once however many traces capture it.
class ConstantRows {
 public:
  explicit ConstantRows(std::vector<TableEntry>& table) : table_(&table) {
    for (const TableEntry& row : table) names_.insert(row.name);
  }

  ir::TensorId row_of(const at::Tensor& constant) {
    const auto [known, is_new] = rows_.try_emplace(constant.unsafeGetTensorImpl(), std::ssize(*table_));
    if (is_new) {
      std::string name = "constant" + std::to_string(rows_.size() - 1);
      while (names_.contains(name)) name.insert(0, "_");
      table_->push_back({TableEntry::Kind::Constant, std::move(name), constant});
    }
    return known->second;
  }

 private:
  std::vector<TableEntry>* table_;
  std::unordered_set<std::string> names_;
  std::unordered_map<const c10::TensorImpl*, ir::TensorId> rows_;
};

bool is_for_inference(const TracePtr& guarded) {
  return guarded->signature.training.empty() || !guarded->signature.training.front();
}

/// Whether `other` serves the same call and goes another way than `guarded` at one of its value guards, or has none.
bool is_other_side(const ir::GuardedTrace& guarded, const ir::GuardedTrace& other) {
  if (guarded.method != other.method) return false;
  if (is_proven(other.trace) && std::ranges::none_of(other.trace.nodes, ir::is_value_guard)) {
    return is_same_kind(guarded.signature, other.signature) && takes_shapes(other, example_shapes(guarded.signature));
  }
  return ir::identical(guarded.signature, other.signature) && ir::part_at_value_guard(guarded.trace, other.trace);
}

}  // namespace

Weights weights_of(const std::vector<TableEntry>& table) {
  Weights weights;
  for (const TableEntry& row : table) {
    const auto* kind = std::ranges::find(kKinds, row.kind, &KindPair::second);
    if (kind != kKinds.end()) weights.push_back({kind->first, row.name, row.tensor});
  }
  return weights;
}

Engine::Contents contents_of(const serialize::State& state, const std::string& method) {
  Engine::Contents contents{state.options, method.empty() ? state.name : state.name + "." + method,
                            weights_of(state.tensors)};
  std::vector<std::int32_t> rows;
  rows.reserve(state.tensors.size());
  for (std::int32_t next = 0; const TableEntry& row : state.tensors) {
    rows.push_back(row.kind == TableEntry::Kind::Constant ? BoundTrace::kConstant : next++);
  }
  for (const TracePtr& guarded : state.traces) {
    if (guarded->method != method) continue;
    BoundTrace& bound = contents.traces.emplace_back(guarded);
    for (const ir::Capture& capture : guarded->trace.captures) {
      bound.add_capture(state.tensors[capture.tensor].tensor, rows[capture.tensor]);
    }
  }
  return contents;
}

serialize::State state_of(const Engine& engine, std::vector<bool> training) {
  const Engine::Contents contents = engine.snapshot();
  serialize::State state{contents.options, contents.name, std::move(training)};
  for (const Weight& weight : contents.weights) {
    state.tensors.push_back(
        {std::ranges::find(kKinds, weight.kind, &KindPair::first)->second, weight.name, weight.tensor});
  }
  ConstantRows constants(state.tensors);
  for (const BoundTrace& bound : contents.traces) {
    auto guarded = std::make_shared<ir::GuardedTrace>(*bound.guarded);
    for (std::size_t i = 0; i < bound.rows.size(); ++i) {
      const bool is_constant = bound.rows[i] == BoundTrace::kConstant;
      guarded->trace.captures[i].tensor = is_constant ? constants.row_of(bound.captures[i]) : bound.rows[i];
    }
    state.traces.push_back(std::move(guarded));
  }
  return state;
}

void adopt_trace(serialize::State& state, const serialize::State& other, const ir::GuardedTrace& trace,
                 const std::string& method) {
  auto guarded = std::make_shared<ir::GuardedTrace>(trace);
  guarded->method = method;
  for (ir::Capture& capture : guarded->trace.captures) {
    const TableEntry& wanted = other.tensors.at(capture.tensor);
    const auto holds_it = [&](const TableEntry& row) { return row.tensor.is_same(wanted.tensor); };
    capture.tensor = static_cast<ir::TensorId>(std::ranges::find_if(state.tensors, holds_it) - state.tensors.begin());
    if (std::cmp_less(capture.tensor, state.tensors.size())) continue;
    std::string name = "constant" + std::to_string(capture.tensor);
    while (std::ranges::count(state.tensors, name, &TableEntry::name) > 0) name.insert(0, "_");
    state.tensors.push_back({TableEntry::Kind::Constant, std::move(name), wanted.tensor});
  }
  state.traces.push_back(std::move(guarded));
}

std::vector<std::string> save_warnings(const serialize::State& state, const std::string& reason_for_no_trace) {
  std::vector<std::string> warnings;
  if (std::ranges::none_of(state.traces, is_for_inference) && !reason_for_no_trace.empty()) {
    warnings.push_back("The saved " + state.name + " holds no inference trace, because " + reason_for_no_trace +
                       ". It will not run in eval mode without its original.");
  } else if (std::ranges::none_of(state.traces, is_for_inference)) {
    warnings.push_back(
        "The saved " + state.name +
        " holds no inference trace, so it will not run in eval mode without its original. Call it once in "
        "eval mode before saving, or pass example_inputs to kiln.compile (in C++, call warm_up).");
  }
  for (const TracePtr& guarded : state.traces) {
    const auto guard = std::ranges::find_if(guarded->trace.nodes, ir::is_value_guard);
    // A generator gives its traces only the masks that they were recorded with.
    if (guard == guarded->trace.nodes.end() || guarded->method.starts_with("generate.") ||
        std::ranges::any_of(state.traces, [&](const TracePtr& other) { return is_other_side(*guarded, *other); })) {
      continue;
    }
    warnings.push_back("The saved " + state.name + " depends on tensor values (" + guard->op +
                       "), and holds only one side of that value guard for " + describe(*guarded) +
                       ". Without its original, a call that goes the other way raises InputMismatch. Make such a call "
                       "before saving.");
    break;
  }
  for (const std::string& method : state.methods) {
    if (std::ranges::any_of(state.traces, [&](const TracePtr& guarded) { return guarded->method == method; })) continue;
    warnings.push_back("The saved " + state.name + " holds no trace of its method " + method +
                       ", which will not run without the original. Call it once before saving.");
  }
  for (const std::string& op : serialize::ops_off_default_allowlist(state)) {
    warnings.push_back("The saved " + state.name + " calls " + op +
                       ", which is not on kiln's allowlist. A program that loads its traces must call allow_op first.");
  }
  return warnings;
}

}  // namespace kiln::runtime
