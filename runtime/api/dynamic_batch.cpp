#include "runtime/api/dynamic_batch.h"

#include <ATen/ops/arange.h>
#include <kiln/error.h>

#include <algorithm>
#include <set>

#include "compiler/ir/identical.h"
#include "compiler/ir/open_sizes.h"
#include "runtime/engine/replay.h"
#include "runtime/sizes/ranges.h"
#include "runtime/support/memory.h"

namespace kiln::runtime {
namespace {

std::vector<bool> batched_inputs(std::span<const at::Tensor> example, const DynamicBatch& batch) {
  if (batch.min < 1 || batch.max <= batch.min || batch.max > ir::Symbol::kNoLimit) {
    throw Error(
        c10::str("declare_dynamic_batch needs 1 <= min < max, but they are ", batch.min, " and ", batch.max, "."));
  }
  const auto rows_of = [&](std::size_t i) {
    return i < example.size() && example[i].defined() && example[i].dim() > 0 ? example[i].size(0) : -1;
  };
  const std::int64_t rows = rows_of(batch.inputs.empty() ? 0 : batch.inputs.front());
  if (rows < batch.min || rows > batch.max) {
    throw Error(c10::str("declare_dynamic_batch needs an example whose first dimension is from ", batch.min, " to ",
                         batch.max, "."));
  }
  std::vector<bool> is_batched(example.size());
  for (std::size_t i = 0; i < example.size(); ++i) is_batched[i] = batch.inputs.empty() && rows_of(i) == rows;
  for (const std::size_t i : batch.inputs) {
    if (rows_of(i) != rows)
      throw Error(c10::str("declare_dynamic_batch: the example's input ", i, " does not have ", rows, " rows."));
    is_batched[i] = true;
  }
  return is_batched;
}

/// Dense tensors of their own, in which the example's rows repeat. With no `size`, there are as many as it has.
std::vector<at::Tensor> with_batch_size(std::span<const at::Tensor> example, const std::vector<bool>& is_batched,
                                        std::optional<std::int64_t> size) {
  std::vector<at::Tensor> inputs;
  std::vector<ir::InputSpec> specs;
  for (std::size_t i = 0; i < example.size(); ++i) {
    const at::Tensor copy = example[i].clone();
    inputs.push_back(is_batched[i] && size ? copy.index_select(0, at::arange(*size).remainder(copy.size(0))) : copy);
    specs.push_back(resized_spec(spec_of(copy), inputs.back().sizes().vec()));
  }
  return restrided(inputs, specs);
}

/// The first few, where special cases are likeliest, then odd and even ones in turn at doubling distances.
std::set<std::int64_t> sizes_to_check(const DynamicBatch& batch) {
  std::set<std::int64_t> sizes{batch.max};
  for (std::int64_t step = 0; step < 8; ++step) sizes.insert(std::min(batch.min + step, batch.max));
  bool is_odd = false;
  for (std::int64_t size = 16; size < batch.max; size *= 2, is_odd = !is_odd) {
    sizes.insert(std::max(size + (is_odd ? 1 : 0), batch.min));
  }
  return sizes;
}

/// The line through `here`, at batch size `size`, and `next`, at the size after it.
ir::Expression line_through(std::int64_t size, std::int64_t here, std::int64_t next) {
  using enum ir::Expression::Kind;
  const auto slope = ir::apply(Subtract, next, here);
  const auto rise = slope ? ir::apply(Multiply, *slope, size) : std::nullopt;
  const auto start = rise ? ir::apply(Subtract, here, *rise) : std::nullopt;
  if (!start || *slope == 0) return {Constant, here};
  ir::Expression line{Symbol, 0};
  if (*slope != 1) line = {Multiply, 0, {{Constant, *slope}, line}};
  return *start == 0 ? line : ir::Expression{Add, 0, {line, {Constant, *start}}};
}

void draw_lines(std::int64_t size, ir::Argument& here, const ir::Argument& next) {
  if (here.value.index() != next.value.index()) return;
  if (const auto* integer = std::get_if<std::int64_t>(&here.value); integer != nullptr && here != next) {
    here.value = line_through(size, *integer, std::get<std::int64_t>(next.value));
  } else if (auto* list = std::get_if<ir::Argument::List>(&here.value)) {
    const auto& others = std::get<ir::Argument::List>(next.value);
    for (std::size_t i = 0; i < std::min(list->size(), others.size()); ++i) draw_lines(size, (*list)[i], others[i]);
  }
}

/// It keeps what `here` has wherever the two cannot be compared, which the check at the next size then finds.
ir::Trace extrapolate(std::int64_t size, const ir::Recording& here, const ir::Recording& next) {
  ir::Trace trace = here.trace;
  for (std::size_t n = 0; n < std::min(trace.nodes.size(), next.trace.nodes.size()); ++n) {
    auto& arguments = trace.nodes[n].arguments;
    if (trace.nodes[n].op != next.trace.nodes[n].op) break;
    for (std::size_t a = 0; a < arguments.size(); ++a) {
      draw_lines(size, arguments[a].value, next.trace.nodes[n].arguments[a].value);
    }
  }
  for (std::size_t v = 0; v < here.values.size(); ++v) {
    const ir::Shape& sizes = here.values[v].layout.sizes;
    const bool is_comparable = v < next.values.size() && next.values[v].layout.sizes.size() == sizes.size();
    const ir::Shape& others = is_comparable ? next.values[v].layout.sizes : sizes;
    auto& lines = trace.sizes.emplace_back();
    for (std::size_t d = 0; d < sizes.size(); ++d) lines.push_back(line_through(size, sizes[d], others[d]));
  }
  return trace;
}

/// How the run at batch size `size` departs from what was declared from `first`, as a clause, or nothing.
std::string departure(const Declaration& declared, const Entry& first, const Entry& run, std::int64_t size) {
  const ir::Trace& trace = declared.trace;
  const ir::Recording& seen = *run.planned()->recording;
  for (std::size_t n = 0; n < std::min(trace.nodes.size(), seen.trace.nodes.size()); ++n) {
    const ir::TraceNode& node = seen.trace.nodes[n];
    if (node.op != trace.nodes[n].op) return "it calls " + node.op + " in place of " + trace.nodes[n].op;
    const auto expected = ir::specialize(trace.nodes[n], {&size, 1});
    if (!expected || !ir::identical(*expected, node)) {
      return "the arguments or results of " + node.op + " depend on the batch size in a way that kiln cannot follow";
    }
  }
  if (trace.nodes.size() != seen.trace.nodes.size()) return "it calls another number of ops";
  if (trace.outputs != seen.trace.outputs || !ir::identical(first.trace.guarded->results, run.trace.guarded->results)) {
    return "it returns something else";
  }
  for (std::size_t v = 0; v < seen.values.size(); ++v) {
    if (ir::specialize(trace.sizes.at(v), {&size, 1}) != seen.values[v].layout.sizes) {
      return "a tensor's size is not a linear function of the batch size";
    }
  }
  const auto is_alike = [](const at::Tensor& a, const at::Tensor& b) {
    return a.is_same(b) || (spec_of(a) == spec_of(b) && std::ranges::equal(support::bytes_of(a), support::bytes_of(b)));
  };
  return std::ranges::equal(declared.captures, run.trace.captures, is_alike) ? ""
                                                                             : "it uses other weights or constants";
}

}  // namespace

void declare_batch(Engine& engine, std::span<const at::Tensor> example, const DynamicBatch& batch,
                   c10::function_ref<std::unique_ptr<Call>(std::span<const at::Tensor>)> call_on) {
  const std::vector<bool> is_batched = batched_inputs(example, batch);
  const auto refusal = [&](std::int64_t size, const std::string& reason) {
    return NotTraceable(c10::str(engine.report().name, " cannot have a dynamic batch from ", batch.min, " to ",
                                 batch.max, ": at batch size ", size, ", ", reason, "."));
  };
  const auto record_at = [&](std::int64_t size) {
    const std::vector<at::Tensor> inputs = with_batch_size(example, is_batched, size);
    try {
      return engine.dry_run(*call_on(inputs)).entry;
    } catch (const c10::Error& error) {
      throw refusal(size, std::string("it fails: ") + error.what_without_backtrace());
    }
  };

  // A layer that initialises itself from its first batch must get the user's own.
  record_at(example[std::ranges::find(is_batched, true) - is_batched.begin()].size(0));
  const std::int64_t base = std::min(std::max<std::int64_t>(batch.min, 2), batch.max - 1);
  const Entry first = record_at(base);
  Declaration declared{extrapolate(base, *first.planned()->recording, *record_at(base + 1).planned()->recording),
                       first.trace.captures};
  declared.trace.symbols = {{"batch", batch.min, batch.max, base}};
  for (const std::int64_t size : sizes_to_check(batch)) {
    if (size == 1) continue;
    if (const std::string reason = departure(declared, first, record_at(size), size); !reason.empty()) {
      throw refusal(size, reason);
    }
  }
  // One row is contiguous in more ways than several are, so the ops may differ where the results do not.
  if (batch.min == 1 && !departure(declared, first, record_at(1), 1).empty()) {
    const std::vector<at::Tensor> inputs = with_batch_size(example, is_batched, 1);
    if (const std::string reason = engine.difference(*call_on(inputs), declared); !reason.empty())
      throw refusal(1, reason);
  }
  const std::vector<at::Tensor> inputs = with_batch_size(example, is_batched, std::nullopt);
  engine.declare(*call_on(inputs), std::move(declared));
}

}  // namespace kiln::runtime
