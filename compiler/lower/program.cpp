#include "compiler/lower/program.h"

#include <algorithm>

#include <iterator>
#include <map>

#include "compiler/ir/internal_error.h"
#include "compiler/ir/overloaded.h"

#include "compiler/lower/buffers.h"
#include "compiler/lower/fuse.h"
#include "compiler/lower/schedule.h"

namespace kiln::lower {
namespace {

constexpr double kBytesCopiedPerCycle = 16;

double cycles_to_copy(Size bytes) { return static_cast<double>(bytes.typical()) / kBytesCopiedPerCycle; }

void append(ComputeStep& step, ComputeStep more) {
  if (more.cycles > step.cycles) step.work = more.work;
  std::ranges::move(more.parts, std::back_inserter(step.parts));
  step.cycles += more.cycles;
  step.flops += more.flops;
  step.origins.insert(step.origins.end(), more.origins.begin(), more.origins.end());
  std::ranges::sort(step.origins);
  step.origins.erase(std::ranges::unique(step.origins).begin(), step.origins.end());
}

/// Whether the two are products of one operand, as the projections to queries, keys and values are, and neither needs
/// the other.
bool are_parallel_products(const ComputeStep& first, const ComputeStep& second) {
  if (first.is_strip || second.is_strip || first.flops == 0 || second.flops == 0) return false;
  bool share_an_operand = false;
  for (const auto& [left, right] : {std::pair(&first, &second), std::pair(&second, &first)}) {
    for (const auto& part : left->parts) {
      const auto* call = std::get_if<KernelCall>(&part);
      if (call == nullptr) return false;
      for (const auto& other_part : right->parts) {
        const auto* other = std::get_if<KernelCall>(&other_part);
        for (std::size_t i = 0; other != nullptr && i < other->arguments.size(); ++i) {
          if (other->arguments[i].buffer == call->arguments[0].buffer) return false;
          share_an_operand |=
              std::ranges::count(call->arguments, other->arguments[i].buffer, &KernelCall::Argument::buffer) > 0;
        }
      }
    }
  }
  return share_an_operand;
}

/// They then cost one barrier, and share out more evenly. Their weights stay apart, and so do their epilogues.
void merge_parallel_products(Program& program) {
  constexpr std::size_t kMostMerged = 4;
  std::vector<Step> steps;
  for (Step& step : program.steps) {
    auto* last = steps.empty() ? nullptr : std::get_if<ComputeStep>(&steps.back());
    auto* next = std::get_if<ComputeStep>(&step);
    if (last != nullptr && next != nullptr && last->parts.size() < kMostMerged && are_parallel_products(*last, *next)) {
      append(*last, std::move(*next));
    } else {
      steps.push_back(std::move(step));
    }
  }
  program.steps = std::move(steps);
}

class ProgramBuilder {
 public:
  ProgramBuilder(const ir::Graph& graph, const ir::Target& target)
      : graph_(graph),
        target_(target),
        fusion_(fuse(graph, target)),
        buffer_of_(graph.size(), -1),
        leaves_strip_(graph.size()) {
    for (const ir::NodeId output : graph.outputs) leaves_strip_[graph.under_views(output)] = true;
    for (ir::NodeId id = 0; id < graph.size(); ++id) {
      if (graph[id].is<ir::View>()) continue;
      if (fusion_.stored[id]) strips_[graph[id].strip.number].last = id;
      for (const ir::NodeId operand : graph[id].operands) {
        const ir::NodeId base = graph.under_views(operand);
        if (graph[base].strip != graph[id].strip) leaves_strip_[base] = true;
      }
    }
  }

  Program build() {
    for (ir::NodeId id = 0; id < graph_.size(); ++id) {
      if (fusion_.stored[id]) add_node(id);
    }
    // Every output is copied out, so that no two share memory. Most of these copies are elided afterwards.
    for (const ir::NodeId output : graph_.outputs) {
      program_.outputs.push_back(add_buffer({Buffer::Kind::Output, graph_[output].bytes()}));
      add_copy(program_.outputs.back(), buffer(output));
    }
    return std::move(program_);
  }

 private:
  [[nodiscard]] BufferId buffer(ir::NodeId id) const { return buffer_of_[graph_.under_reshapes(id)]; }

  [[nodiscard]] bool is_local(ir::NodeId id) const { return graph_[id].strip.number != 0 && !leaves_strip_[id]; }

  BufferId add_buffer(Buffer buffer) {
    program_.buffers.push_back(buffer);
    return static_cast<BufferId>(program_.buffers.size() - 1);
  }

  void add_copy(BufferId to, BufferId from) {
    const Size bytes = program_.buffers[to].bytes;
    program_.steps.emplace_back(ComputeStep{{Copy{to, from, bytes}}, cycles_to_copy(bytes), bytes});
  }

  void add_node(ir::NodeId id) {
    const ir::Node& node = graph_[id];
    if (const auto* source = node.as<ir::Source>()) {
      buffer_of_[id] = add_buffer({Buffer::Kind::Source, node.bytes(), source->storage});
    } else if (const auto* folded = node.as<ir::Folded>()) {
      buffer_of_[id] = add_buffer({Buffer::Kind::Folded, node.bytes(), folded->index});
    } else if (node.is<ir::Reinterpret>()) {
      buffer_of_[id] = buffer(node.operands[0]);
    } else if (const auto* guard = node.as<ir::Guard>()) {
      program_.steps.emplace_back(GuardStep{*guard, buffer(node.operands[0])});
    } else if (const auto* aten = node.as<ir::Aten>()) {
      AtenStep step{aten->node};
      for (std::size_t i = 0; i < aten->storages.size(); ++i)
        step.operands.emplace_back(aten->storages[i], buffer(node.operands[i]));
      step_of_[id] = program_.steps.size();
      program_.steps.emplace_back(std::move(step));
    } else if (const auto* result = node.as<ir::AtenResult>()) {
      buffer_of_[id] = result_buffer(std::get<AtenStep>(program_.steps[step_of_.at(node.operands[0])]), result->storage,
                                     node.bytes());
    } else {
      buffer_of_[id] = add_buffer(is_local(id) ? Buffer{Buffer::Kind::Local, node.bytes() / node.strip.tasks}
                                               : Buffer{Buffer::Kind::Scratch, node.bytes()});
      if (node.is<ir::Update>()) add_copy(buffer_of_[id], buffer(node.operands[0]));
      add_compute_step(id);
    }
  }

  BufferId result_buffer(AtenStep& step, ir::StorageId storage, Size bytes) {
    for (const auto& [operand, written] : step.operands) {
      if (operand == storage) return written;
    }
    return step.results.emplace_back(storage, add_buffer({Buffer::Kind::Aten, bytes})).second;
  }

  void add_compute_step(ir::NodeId id) {
    const ir::Node& node = graph_[id];
    ComputeStep step{.work = node.count(), .origins = {node.origin}};
    if (const auto* assemble = node.as<ir::Assemble>()) {
      for (std::size_t i = 0; i < node.operands.size(); ++i) {
        const ir::Node& piece = graph_[node.operands[i]];
        if (!is_fill(piece, assemble->pieces[i])) continue;
        ir::Placement runs = assemble->pieces[i].coalesced();
        runs.strides.insert(runs.strides.begin(), 3 - runs.sizes.size(), 0);
        runs.sizes.insert(runs.sizes.begin(), 3 - runs.sizes.size(), 1);
        step.parts.emplace_back(Fill{buffer_of_[id], std::move(runs), piece.dtype, piece.as<ir::Constant>()->value});
        step.cycles += cycles_to_copy(piece.bytes());
      }
    }
    for (Draft& draft : fusion_.kernels[id]) {
      step.cycles += estimate_cycles(draft.kernel, target_);
      for (const auto& site : draft.sites) {
        const ir::Node& inlined = graph_[site.first];
        step.origins.push_back(inlined.origin);
        if (inlined.is_contraction()) step.flops += 2 * graph_[inlined.operands[0]].count();
        if (inlined.count().typical() > step.work.typical()) step.work = inlined.count();
      }
      step.parts.emplace_back(call_of(id, draft));
    }
    // A strip's step waits for its last node, so that what it needs from outside comes first.
    auto& [last, whole] = strips_[node.strip.number];
    append(whole, std::move(step));
    whole.is_strip = node.strip.number != 0;
    if (whole.is_strip && id != last) return;
    if (!whole.parts.empty()) program_.steps.emplace_back(std::move(whole));
    whole = {};
  }

  /// Moves constant offsets out of the kernel and into its arguments, so that more kernels come out the same.
  KernelCall call_of(ir::NodeId owner, Draft& draft) {
    Kernel& kernel = draft.kernel;
    KernelCall call{static_cast<std::int32_t>(program_.kernels.size()), kernel.tasks()};
    if (is_local(owner)) within_task(draft, owner, kernel.destination);
    const Size written_from = std::exchange(kernel.destination.constant, 0);
    call.arguments.push_back({buffer_of_[owner], written_from * ir::size_of(graph_[owner].dtype)});
    for (const ir::NodeId input : draft.inputs) {
      const auto loads_input = [&](const Instr& instr) {
        return instr.kind == Instr::Kind::Load && instr.number == std::ssize(call.arguments);
      };
      const Size first = std::ranges::find_if(kernel.body, loads_input)->index.constant;
      for (Instr& instr : kernel.body) {
        if (!loads_input(instr)) continue;
        if (is_local(input)) within_task(draft, input, instr.index);
        instr.may_overread =
            can_overread(kernel, instr.index, program_.buffers[buffer_of_[input]].bytes / ir::size_of(instr.dtype));
        instr.index.constant -= first;
      }
      call.arguments.push_back({buffer_of_[input], first * ir::size_of(graph_[input].dtype)});
    }
    call.sizes = variable_sizes(kernel);
    program_.kernels.push_back(std::move(kernel));
    return call;
  }

  /// Makes an index into a node of the draft's strip count from the start of the running task's elements.
  void within_task(const Draft& draft, ir::NodeId id, Affine& index) const {
    const Kernel& kernel = draft.kernel;
    const Size elements = graph_[id].count() / graph_[id].strip.tasks;
    Size stride = elements;
    for (std::int32_t level = draft.strip_levels; level-- > 0;) {
      const auto counter = std::ranges::find(kernel.body, loop_bit(kernel.nest[level].loop), &Instr::loops);
      index.add({0, {{static_cast<InstrId>(counter - kernel.body.begin()), 1}}}, -stride);
      stride *= kernel.nest[level].count;
    }
    ir::check(kernel.lowest(index) >= 0 && kernel.highest(index) < elements,
              "a task of a strip uses another's elements");
  }

  /// Whether `index` stays in its buffer even where every vector loop runs on to the end of its last vector.
  static bool can_overread(const Kernel& kernel, const Affine& index, Size elements) {
    Size highest = kernel.highest(index);
    bool has_tail = false;
    for (LoopId id = 0; id < std::ssize(kernel.loops); ++id) {
      has_tail |= (kernel.loops_of(index) & loop_bit(id)) != 0 && kernel.loops[id].extent % kernel.loops[id].lanes != 0;
    }
    for (const auto& term : index.terms) {
      const Instr& counter = kernel.body[term.instr];
      if (counter.kind != Instr::Kind::Counter) continue;
      highest += max(term.coefficient, 0) *
                 (ir::round_up(counter.extent, kernel.loops[counter.number].lanes) - counter.extent);
    }
    return has_tail && generally_at_most(highest, elements - 1);
  }

  const ir::Graph& graph_;
  const ir::Target& target_;
  Fusion fusion_;
  std::vector<BufferId> buffer_of_;
  /// By node: whether something outside its strip uses it.
  std::vector<bool> leaves_strip_;
  struct OpenStrip {
    ir::NodeId last = 0;
    ComputeStep step;
  };
  std::map<std::int32_t, OpenStrip> strips_;

  std::map<ir::NodeId, std::size_t> step_of_;
  Program program_;
};

}  // namespace

Program lower(const ir::Graph& graph, const ir::Target& target) {
  Program program = ProgramBuilder(graph, target).build();
  elide_copies(program);
  merge_parallel_products(program);
  reuse_buffers(program);
  return program;
}

Program specialize(Program program, ir::SizeValues& sizes) {
  const auto settle = [&](Size& size) { size = sizes(size); };
  const ir::Overloaded settle_part{
      [&](KernelCall& call) {
        settle(call.tasks);
        for (auto& argument : call.arguments) settle(argument.byte_offset);
        std::ranges::for_each(call.sizes, settle);
      },
      [&](Fill& fill) {
        std::ranges::for_each(fill.layout.sizes, settle);
        std::ranges::for_each(fill.layout.strides, settle);
        settle(fill.layout.offset);
      },
      [&](Copy& copy) { settle(copy.bytes); },
  };
  for (Buffer& buffer : program.buffers) settle(buffer.bytes);
  for (Step& any : program.steps) {
    auto* step = std::get_if<ComputeStep>(&any);
    if (step == nullptr) continue;
    for (auto& part : step->parts) std::visit(settle_part, part);
    step->cycles *=
        static_cast<double>(sizes(step->work)) / static_cast<double>(std::max<std::int64_t>(step->work.typical(), 1));
    settle(step->work);
    settle(step->flops);
  }
  reuse_buffers(program);
  return program;
}

}  // namespace kiln::lower
