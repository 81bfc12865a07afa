#include "serialize/contents.h"

#include <algorithm>
#include <map>
#include <string_view>

#include "serialize/allowlist.h"
#include "serialize/appendix.h"
#include "serialize/program/program.h"
#include "serialize/support/errors.h"
#include "serialize/support/text.h"

namespace kiln::serialize {
namespace {

bool is_in_state_dict(const TableEntry& entry) {
  return entry.kind == TableEntry::Kind::Parameter || entry.kind == TableEntry::Kind::Buffer;
}

void fill_table(Program& program, const Contents& contents) {
  using Index = std::map<std::string_view, at::Tensor>;
  const Index state_dict(contents.state_dict.begin(), contents.state_dict.end());
  const Index constants(contents.constants.begin(), contents.constants.end());
  if (state_dict.size() != contents.state_dict.size() || constants.size() != contents.constants.size()) {
    fail_damaged("one of its dicts has a key twice");
  }
  for (std::size_t row = 0; row < program.state.tensors.size(); ++row) {
    TableEntry& entry = program.state.tensors[row];
    const Index& index = is_in_state_dict(entry) ? state_dict : constants;
    const auto found = index.find(entry.name);
    if (found == index.end() || !found->second.defined()) fail_damaged("it lacks the tensor " + in_quotes(entry.name));
    entry.tensor = found->second;
    if (!program.requires_grad[row] || entry.tensor.requires_grad()) continue;
    if (!entry.tensor.is_floating_point() && !entry.tensor.is_complex()) {
      fail_damaged(in_quotes(entry.name) + " is to have gradients, but holds no floats");
    }
    entry.tensor.set_requires_grad(true);
  }
}

void apply_allowlist(State& state, UnlistedOps unlisted) {
  if (unlisted == UnlistedOps::Accept) return;
  std::erase_if(state.traces, [&](const auto& guarded) {
    const auto& nodes = guarded->trace.nodes;
    const auto node = std::ranges::find_if_not(nodes, is_allowed_op, &ir::TraceNode::op);
    if (node != nodes.end() && unlisted == UnlistedOps::Refuse) {
      throw FormatError("it calls the op " + in_quotes(node->op) +
                        ", which is not on kiln's allowlist. If you trust the op with arguments from this file, pass "
                        "its name to kiln::allow_op (kiln.allow_op in Python) first");
    }
    return node != nodes.end();
  });
}

/// A reader of format 1 would ignore the two lists and autocast, and run the trace for a call that it does not hold
/// for. It would take a range that starts at 0 for damage.
bool needs_format_2(const std::shared_ptr<const ir::GuardedTrace>& guarded) {
  return !guarded->signature.distinct_inputs.empty() || guarded->signature.autocast ||
         !guarded->trace.confirmed.empty() || std::ranges::count(guarded->trace.symbols, 0, &ir::Symbol::lowest) > 0;
}

}  // namespace

std::int64_t format_of(const State& state) {
  const bool is_newer = !state.methods.empty() || state.options.precision != Precision::Full ||
                        std::ranges::any_of(state.traces, needs_format_2) ||
                        PythonStateDict(state.original).differs_from_table();
  return is_newer ? 2 : 1;
}

void check_format(std::int64_t format) {
  if (format < 1) fail_damaged("its format number is " + std::to_string(format));
  if (format > kFormat) {
    throw FormatError("a newer kiln wrote it, in format " + std::to_string(format) +
                      "; kiln " KILN_VERSION " reads up to format " + std::to_string(kFormat) + ". Upgrade kiln");
  }
}

Contents to_contents(const State& state) {
  Contents contents{.format = format_of(state), .program = write_program(state), .original = state.original};
  for (const TableEntry& entry : state.tensors) {
    (is_in_state_dict(entry) ? contents.state_dict : contents.constants).emplace_back(entry.name, entry.tensor);
  }
  return contents;
}

State from_contents(Contents contents, UnlistedOps unlisted) {
  check_format(contents.format);
  Program program = read_program(contents.program);
  apply_allowlist(program.state, unlisted);
  fill_table(program, contents);
  program.state.original = std::move(contents.original);
  return std::move(program.state);
}

}  // namespace kiln::serialize
