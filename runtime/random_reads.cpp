#include "runtime/random_reads.h"

#include <algorithm>
#include <vector>

#include "runtime/trace_budget.h"

namespace kiln::runtime {
namespace {

std::int64_t integer_argument(const ir::TraceNode& node, std::string_view name) {
  const auto argument = std::ranges::find(node.arguments, name, &ir::NamedArgument::name);
  const auto* integer = argument == node.arguments.end() ? nullptr : std::get_if<std::int64_t>(&argument->value.value);
  return integer == nullptr ? 0 : *integer;
}

bool draws_among_many(const ir::TraceNode& node) {
  constexpr auto kFew = static_cast<double>(TraceBudget::kMostSides);
  const auto number = [&](std::string_view name) { return static_cast<double>(integer_argument(node, name)); };
  if (node.op.starts_with("aten::randint")) return number("high") - number("low") > kFew;
  if (node.op.starts_with("aten::randperm")) return number("n") > kFew;
  if (node.op.starts_with("aten::random")) return false;
  return node.op.starts_with("aten::rand") || node.op.starts_with("aten::uniform") ||
         node.op.starts_with("aten::normal");
}

}  // namespace

bool reads_random_number(const ir::Recording& recording) {
  const ir::Trace& trace = recording.trace;
  std::vector<bool> is_drawn(trace.value_count);
  for (const ir::TraceNode& node : trace.nodes) {
    bool reads_drawn = false;
    for (const ir::NamedArgument& argument : node.arguments) {
      ir::for_each_value(argument.value, [&](ir::ValueId id) { reads_drawn = reads_drawn || is_drawn[id]; });
    }
    if (reads_drawn && node.op == "aten::item") return true;
    const bool draws = draws_among_many(node);
    for (const ir::Argument& result : node.results) {
      // Comparing a random number, or making an integer of it, may leave few values.
      ir::for_each_value(result, [&](ir::ValueId id) {
        is_drawn[id] = draws || (reads_drawn && is_float(recording.values[id].dtype));
      });
    }
  }
  return false;
}

const Entry* refused_for_random_reads(Call& call, const Store::Version& version) {
  const auto found = std::ranges::find_if(version.entries, [&](const EntryPtr& entry) {
    const ir::Signature& signature = entry->guarded->signature;
    return entry->refusal == kReadsRandomNumber && signature.training == call.training() &&
           call.has_arguments(signature.arguments) && entry->is_current();
  });
  return found == version.entries.end() ? nullptr : found->get();
}

}  // namespace kiln::runtime
