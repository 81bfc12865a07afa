#include "compiler/lower/program.h"

#include <algorithm>
#include <array>
#include <map>

#include "compiler/ir/overloaded.h"
#include "compiler/ir/text.h"
#include "compiler/lower/buffers.h"
#include "compiler/lower/fuse.h"
#include "compiler/lower/schedule.h"

namespace kiln::lower {
namespace {

constexpr double kBytesCopiedPerCycle = 16;

class ProgramBuilder {
 public:
  ProgramBuilder(const ir::Graph& graph, const ir::Target& target)
      : graph_(graph), target_(target), fusion_(fuse(graph, target)), buffer_of_(graph.size(), -1) {}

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

  BufferId add_buffer(Buffer buffer) {
    program_.buffers.push_back(buffer);
    return static_cast<BufferId>(program_.buffers.size() - 1);
  }

  void add_copy(BufferId to, BufferId from) {
    const std::int64_t bytes = program_.buffers[to].bytes;
    program_.steps.emplace_back(
        ComputeStep{{Copy{to, from, bytes}}, static_cast<double>(bytes) / kBytesCopiedPerCycle});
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
      buffer_of_[id] = add_buffer({Buffer::Kind::Scratch, node.bytes()});
      if (node.is<ir::Update>()) add_copy(buffer_of_[id], buffer(node.operands[0]));
      add_compute_step(id);
    }
  }

  BufferId result_buffer(AtenStep& step, ir::StorageId storage, std::int64_t bytes) {
    for (const auto& [operand, written] : step.operands) {
      if (operand == storage) return written;
    }
    return step.results.emplace_back(storage, add_buffer({Buffer::Kind::Aten, bytes})).second;
  }

  void add_compute_step(ir::NodeId id) {
    const ir::Node& node = graph_[id];
    ComputeStep step{.origins = {node.origin}};
    if (const auto* assemble = node.as<ir::Assemble>()) {
      for (std::size_t i = 0; i < node.operands.size(); ++i) {
        const ir::Node& piece = graph_[node.operands[i]];
        if (!is_fill(piece, assemble->pieces[i])) continue;
        ir::Layout runs = assemble->pieces[i].coalesced();
        runs.strides.insert(runs.strides.begin(), 3 - runs.sizes.size(), 0);
        runs.sizes.insert(runs.sizes.begin(), 3 - runs.sizes.size(), 1);
        step.parts.emplace_back(Fill{buffer_of_[id], std::move(runs), piece.dtype, piece.as<ir::Constant>()->value});
        step.cycles += static_cast<double>(piece.bytes()) / kBytesCopiedPerCycle;
      }
    }
    for (Draft& draft : fusion_.kernels[id]) {
      step.cycles += estimate_cycles(draft.kernel, target_);
      for (const auto& site : draft.sites) {
        const ir::Node& inlined = graph_[site.first];
        step.origins.push_back(inlined.origin);
        if (inlined.is_contraction()) step.flops += 2 * static_cast<double>(graph_[inlined.operands[0]].count());
      }
      step.parts.emplace_back(call_of(id, draft));
    }
    std::ranges::sort(step.origins);
    step.origins.erase(std::ranges::unique(step.origins).begin(), step.origins.end());
    if (!step.parts.empty()) program_.steps.emplace_back(std::move(step));
  }

  /// Moves constant offsets out of the kernel and into its arguments, so that more kernels come out the same.
  KernelCall call_of(ir::NodeId owner, Draft& draft) {
    Kernel& kernel = draft.kernel;
    KernelCall call{static_cast<std::int32_t>(program_.kernels.size()), kernel.tasks()};
    const std::int64_t written_from = std::exchange(kernel.destination.constant, 0);
    call.arguments.push_back({buffer_of_[owner], written_from * ir::size_of(graph_[owner].dtype)});
    for (const ir::NodeId input : draft.inputs) {
      const auto loads_input = [&](const Instr& instr) {
        return instr.kind == Instr::Kind::Load && instr.number == std::ssize(call.arguments);
      };
      const std::int64_t first = std::ranges::find_if(kernel.body, loads_input)->index.constant;
      for (Instr& instr : kernel.body) {
        if (!loads_input(instr)) continue;
        instr.may_overread = can_overread(kernel, instr.index, graph_[input].count());
        instr.index.constant -= first;
      }
      call.arguments.push_back({buffer_of_[input], first * ir::size_of(graph_[input].dtype)});
    }
    program_.kernels.push_back(std::move(kernel));
    return call;
  }

  /// Whether `index` stays in its buffer even where every vector loop runs on to the end of its last vector.
  static bool can_overread(const Kernel& kernel, const Affine& index, std::int64_t elements) {
    std::int64_t highest = kernel.highest(index);
    bool has_tail = false;
    for (LoopId id = 0; id < std::ssize(kernel.loops); ++id) {
      has_tail |= (kernel.loops_of(index) & loop_bit(id)) != 0 && kernel.loops[id].extent % kernel.loops[id].lanes != 0;
    }
    for (const auto& term : index.terms) {
      const Instr& counter = kernel.body[term.instr];
      if (counter.kind != Instr::Kind::Counter) continue;
      highest += std::max<std::int64_t>(term.coefficient, 0) *
                 (ir::round_up(counter.extent, kernel.loops[counter.number].lanes) - counter.extent);
    }
    return has_tail && highest < elements;
  }

  const ir::Graph& graph_;
  const ir::Target& target_;
  Fusion fusion_;
  std::vector<BufferId> buffer_of_;
  std::map<ir::NodeId, std::size_t> step_of_;
  Program program_;
};

std::string buffer_text(const Program& program, BufferId id) {
  constexpr std::array kKinds{"source", "folded", "arena", "output", "aten"};
  const Buffer& buffer = program.buffers[id];
  return " b" + std::to_string(id) + "(" + kKinds.at(static_cast<std::size_t>(buffer.kind)) + " " +
         std::to_string(buffer.place) + ")";
}

}  // namespace

Program lower(const ir::Graph& graph, const ir::Target& target) {
  Program program = ProgramBuilder(graph, target).build();
  elide_copies(program);
  reuse_buffers(program);
  return program;
}

std::string to_text(const Program& program) {
  std::string text = "arena of " + std::to_string(program.arena_bytes) + " bytes\n";
  const auto name = [&](BufferId id) { return buffer_text(program, id); };
  const ir::Overloaded print_part{
      [&](const KernelCall& call) {
        text += "kernel";
        for (const auto& argument : call.arguments)
          text += name(argument.buffer) + "+" + std::to_string(argument.byte_offset);
        text += "\n" + to_text(program.kernels[call.kernel]);
      },
      [&](const Fill& fill) { text += "fill" + name(fill.buffer) + " " + ir::to_text(fill.layout) + "\n"; },
      [&](const Copy& copy) { text += "copy" + name(copy.to) + name(copy.from) + "\n"; },
  };
  const ir::Overloaded print_step{
      [&](const ComputeStep& step) {
        for (const auto& part : step.parts) std::visit(print_part, part);
      },
      [&](const AtenStep& step) {
        text += "aten " + std::to_string(step.node);
        for (const auto& operand : step.operands) text += name(operand.second);
        text += " ->";
        for (const auto& result : step.results) text += name(result.second);
        text += "\n";
      },
      [&](const GuardStep& step) { text += "guard" + name(step.condition) + "\n"; },
  };
  for (std::size_t i = 0; i < program.steps.size(); ++i) {
    text += "\nstep " + std::to_string(i) + ": ";
    std::visit(print_step, program.steps[i]);
  }
  return text;
}

}  // namespace kiln::lower
