#include "runtime/plan/interpreter.h"

#include <c10/core/GradMode.h>
#include <kiln/error.h>

#include "compiler/ir/identical.h"
#include "compiler/ir/open_sizes.h"
#include "runtime/plan/aten_call.h"
#include "runtime/record/undo_log.h"
#include "runtime/sizes/ranges.h"

namespace kiln::runtime {
namespace {

/// For each node, the values that nothing needs after it.
std::vector<std::vector<ir::ValueId>> last_uses(const ir::Trace& trace) {
  std::vector<bool> needed_later(trace.value_count, false);
  for (const ir::ValueId output : trace.outputs) needed_later[output] = true;
  std::vector<std::vector<ir::ValueId>> uses(trace.nodes.size());
  for (std::size_t n = trace.nodes.size(); n-- > 0;) {
    const auto note = [&](ir::ValueId value) {
      if (!needed_later[value]) uses[n].push_back(value);
      needed_later[value] = true;
    };
    for (const ir::Argument& result : trace.nodes[n].results) ir::for_each_value(result, note);
    for (const ir::NamedArgument& argument : trace.nodes[n].arguments) ir::for_each_value(argument.value, note);
  }
  return uses;
}

std::size_t nodes_before_last_guard(const ir::Trace& trace) {
  std::size_t count = trace.nodes.size();
  while (count > 0 && !ir::is_value_guard(trace.nodes[count - 1])) --count;
  return count;
}

std::vector<AtenCall> resolve_calls(const ir::Trace& trace, std::span<const at::Tensor> inputs) {
  if (trace.symbols.empty()) return {trace.nodes.begin(), trace.nodes.end()};
  const RangeFit fit(trace, inputs);
  std::vector<AtenCall> calls;
  calls.reserve(trace.nodes.size());
  for (const ir::TraceNode& node : trace.nodes) {
    const auto concrete = ir::specialize(node, fit.symbols);
    if (!concrete) throw InputMismatch("At these sizes, an argument of " + node.op + " overflows or divides by zero.");
    calls.emplace_back(*concrete);
  }
  return calls;
}

}  // namespace

std::optional<std::vector<at::Tensor>> interpret(const ir::Trace& trace, std::span<const at::Tensor> inputs,
                                                 std::span<const at::Tensor> captures,
                                                 c10::function_ref<void()> between_ops, AfterOp after_op) {
  // Resolving every op first means that one which this process lacks leaves nothing half done.
  const std::vector<AtenCall> calls = resolve_calls(trace, inputs);
  const auto dying = last_uses(trace);
  const std::size_t revocable = nodes_before_last_guard(trace);

  std::vector<at::Tensor> values(trace.value_count);
  for (std::size_t i = 0; i < inputs.size(); ++i) values[trace.inputs[i]] = inputs[i];
  for (std::size_t i = 0; i < captures.size(); ++i) values[trace.captures[i].value] = captures[i];
  const auto read = [&](ir::ValueId value) { return values[value]; };
  const auto define = [&](ir::ValueId value, at::Tensor tensor) { values[value] = std::move(tensor); };

  std::optional<record::UndoLog> undo;
  if (revocable > 0) undo.emplace();
  const bool gradients = c10::GradMode::is_enabled();
  for (std::size_t n = 0; n < calls.size(); ++n) {
    const c10::AutoGradMode mode(gradients && trace.nodes[n].grad_enabled);
    if (between_ops) between_ops();
    if (n == revocable) undo.reset();
    if (!calls[n](read, define, undo ? &*undo : nullptr)) {
      if (undo) undo->roll_back();
      return std::nullopt;
    }
    if (after_op) after_op(n, values);
    for (const ir::ValueId value : dying[n]) values[value].reset();
  }

  std::vector<at::Tensor> outputs;
  outputs.reserve(trace.outputs.size());
  for (const ir::ValueId output : trace.outputs) outputs.push_back(values[output]);
  return outputs;
}

}  // namespace kiln::runtime
