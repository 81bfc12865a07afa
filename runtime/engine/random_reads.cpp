#include "runtime/engine/random_reads.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "runtime/engine/trace_budget.h"

namespace kiln::runtime {
namespace {

std::int64_t integer_argument(const ir::TraceNode& node, std::string_view name) {
  const auto argument = std::ranges::find(node.arguments, name, &ir::NamedArgument::name);
  const auto* integer = argument == node.arguments.end() ? nullptr : std::get_if<std::int64_t>(&argument->value.value);
  return integer == nullptr ? 0 : *integer;
}

/// How many values an element of the node's result may have by chance alone; 1 where it is not known to be many.
double outcomes_of(const ir::TraceNode& node) {
  const auto number = [&](std::string_view name) { return static_cast<double>(integer_argument(node, name)); };
  if (node.op.starts_with("aten::randint")) return number("high") - number("low");
  if (node.op.starts_with("aten::randperm")) return number("n");
  const bool is_continuous = (node.op.starts_with("aten::rand") && !node.op.starts_with("aten::random")) ||
                             node.op.starts_with("aten::uniform") || node.op.starts_with("aten::normal");
  return is_continuous ? std::numeric_limits<double>::infinity() : 1;
}

}  // namespace

bool reads_random_number(const ir::Recording& recording) {
  std::vector<double> outcomes(recording.trace.value_count, 1);
  double sides = 1;
  for (const ir::TraceNode& node : recording.trace.nodes) {
    double given = 1;
    for (const ir::NamedArgument& argument : node.arguments) {
      ir::for_each_value(argument.value, [&](ir::ValueId id) {
        given = std::max(given, outcomes[id]);
        // Reading it again adds no side.
        if (node.op == "aten::item") outcomes[id] = 1;
      });
    }
    if (node.op == "aten::item") sides *= given;
    const double drawn = outcomes_of(node);
    for (const ir::Argument& result : node.results) {
      // Comparing a random number, or making an integer of it, may leave few values.
      ir::for_each_value(result, [&](ir::ValueId id) {
        outcomes[id] = std::max(drawn, is_float(recording.values[id].dtype) ? given : 1);
      });
    }
  }
  return sides > TraceBudget::kMostSides;
}

const Entry* refused_for_random_reads(Call& call, const Store::Version& version) {
  const auto found = std::ranges::find_if(version.entries, [&](const EntryPtr& entry) {
    const ir::Signature& signature = entry->trace.guarded->signature;
    return entry->fallback() && entry->fallback()->reason == kReadsRandomNumber &&
           signature.training == call.training() && call.has_arguments(signature.arguments) && entry->is_current();
  });
  return found == version.entries.end() ? nullptr : found->get();
}

}  // namespace kiln::runtime
