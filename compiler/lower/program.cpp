#include "compiler/lower/program.h"

#include <algorithm>
#include <map>
#include <utility>

#include "compiler/ir/internal_error.h"
#include "compiler/ir/overloaded.h"
#include "compiler/lower/buffers.h"
#include "compiler/lower/fuse.h"
#include "compiler/lower/in_place.h"
#include "compiler/lower/parallel_steps.h"
#include "compiler/lower/schedule.h"
#include "compiler/lower/shared_kernels.h"
#include "compiler/lower/strips.h"

namespace kiln::lower {
namespace {

class ProgramBuilder {
 public:
  ProgramBuilder(const ir::Graph& graph, const ir::Target& target)
      : graph_(graph),
        target_(target),
        fusion_(fuse(graph, target)),
        conditions_(find_conditions(graph)),
        repeated_(find_repeated(graph)),
        buffer_of_(graph.size(), -1),
        readers_(graph.size()) {
    for (const ir::NodeId output : graph.outputs) ++readers_[graph.under_views(output)];
    for (ir::NodeId id = 0; id < graph.size(); ++id) {
      for (const Draft& draft : fusion_.kernels[id]) {
        for (const ir::NodeId input : draft.inputs) ++readers_[input];
        if (draft.condition >= 0) ++readers_[draft.condition];
      }
      if (graph[id].is<ir::Scan>()) state_before_[graph[id].operands[1]] = graph[id].operands[0];
      if (!takes_buffers(graph[id])) continue;
      for (const ir::NodeId operand : graph[id].operands) ++readers_[graph.under_views(operand)];
    }
  }

  Program build() {
    for (ir::NodeId id = 0; id < graph_.size(); ++id) {
      if (fusion_.stored[id]) add_node(id);
    }
    close_strip();
    add_outputs(graph_.outputs);
    return std::move(program_);
  }

 private:
  /// Where in its buffer a node lies in a loop's first turn, and how far it moves with each, in bytes.
  struct Motion {
    Size first;
    Size per_turn;
  };

  [[nodiscard]] BufferId buffer(ir::NodeId id) const { return buffer_of_[graph_.under_reshapes(id)]; }

  static bool takes_buffers(const ir::Node& node) {
    return node.is<ir::Aten, ir::Guard, ir::Handover, ir::Scatter, ir::Update, ir::Reinterpret, ir::Turn, ir::Scan>();
  }

  BufferId add_buffer(Buffer buffer) {
    program_.buffers.push_back(buffer);
    return static_cast<BufferId>(program_.buffers.size() - 1);
  }

  void add_copy(BufferId to, BufferId from) { program_.steps.emplace_back(copy_step(program_, to, from)); }

  /// Every output is copied out, so that no two share memory. Most of these copies are elided afterwards.
  void add_outputs(const std::vector<ir::NodeId>& outputs) {
    for (const ir::NodeId output : outputs) {
      program_.outputs.push_back(add_buffer({Buffer::Kind::Output, graph_[output].bytes()}));
      add_copy(program_.outputs.back(), buffer(output));
    }
  }

  /// Gives `to` the contents that are to be written over.
  void start_from(BufferId to, ir::NodeId id) {
    const ir::Node& node = graph_[id];
    const auto* constant = node.as<ir::Constant>();
    if (constant == nullptr) return add_copy(to, buffer(id));
    const Fill fill{to, {{1, 1, node.count()}, {0, 0, 1}, 0}, node.dtype, constant->value};
    program_.steps.emplace_back(ComputeStep{{fill}, cycles_to_copy(node.bytes()), node.count()});
  }

  void add_node(ir::NodeId id) {
    const ir::Node& node = graph_[id];
    if (takes_buffers(node)) close_strip(node.is<ir::Scan>() ? needed_tasks(node) : -1);
    if (const auto* source = node.as<ir::Source>()) {
      buffer_of_[id] = add_buffer({Buffer::Kind::Source, node.bytes(), source->storage});
    } else if (const auto* folded = node.as<ir::Folded>()) {
      buffer_of_[id] = add_buffer({Buffer::Kind::Folded, node.bytes(), folded->index});
    } else if (node.is<ir::Reinterpret>()) {
      buffer_of_[id] = buffer(node.operands[0]);
    } else if (const auto* guard = node.as<ir::Guard>()) {
      program_.steps.emplace_back(GuardStep{*guard, buffer(node.operands[0])});
    } else if (const auto* handover = node.as<ir::Handover>()) {
      add_outputs(node.operands);
      program_.steps.emplace_back(HandoverStep{*handover, node.operands.size()});
    } else if (const auto* aten = node.as<ir::Aten>()) {
      AtenStep step{aten->node};
      for (std::size_t i = 0; i < aten->storages.size(); ++i)
        step.operands.emplace_back(aten->storages[i], buffer(node.operands[i]));
      step.writes_operands =
          std::ranges::any_of(node.operands, [&](ir::NodeId x) { return graph_[x].is<ir::Update>(); });
      aten_step_of_[id] = program_.steps.size();
      program_.steps.emplace_back(std::move(step));
    } else if (const auto* result = node.as<ir::AtenResult>()) {
      buffer_of_[id] = result_buffer(std::get<AtenStep>(program_.steps[aten_step_of_.at(node.operands[0])]),
                                     result->storage, node.bytes());
    } else if (node.is<ir::Carried, ir::Turn, ir::Scan>() || state_before_.contains(id)) {
      add_loop_node(id);
    } else {
      buffer_of_[id] = add_buffer({Buffer::Kind::Scratch, node.bytes()});
      if (node.is<ir::Scatter, ir::Update>()) start_from(buffer_of_[id], node.operands[0]);
      add_compute_step(id);
    }
  }

  /// One buffer holds all of a loop's states. A turn reads one of them and writes the next, so none is ever copied.
  void add_loop_node(ir::NodeId id) {
    const ir::Node& node = graph_[id];
    if (const auto* carried = node.as<ir::Carried>()) {
      buffer_of_[id] = add_buffer({Buffer::Kind::Scratch, node.bytes() * (carried->turns + 1)});
      add_compute_step(id);
      close_strip();
      motions_[id] = {0, node.bytes()};
      loop_.turns = carried->turns;
    } else if (const auto* turn = node.as<ir::Turn>()) {
      buffer_of_[id] = buffer(node.operands[0]);
      motions_[id] =
          turn->backwards ? Motion{node.bytes() * (loop_.turns - 1), -node.bytes()} : Motion{0, node.bytes()};
    } else if (node.is<ir::Scan>()) {
      buffer_of_[id] = buffer(node.operands[0]);
      program_.steps.emplace_back(std::exchange(loop_, {}));
    } else {
      buffer_of_[id] = buffer(state_before_.at(id));
      motions_[id] = {node.bytes(), node.bytes()};
      add_compute_step(id);
    }
  }

  /// A scan's count of needed rows is one of tasks, if the open strip writes the next state with a task for each row.
  [[nodiscard]] BufferId needed_tasks(const ir::Node& scan) const {
    const ir::NodeId next = scan.operands[1];
    const bool is_by_row = scan.operands.size() > 2 && writer_in_strip(next) != nullptr && is_written_by_task(next) &&
                           writer_in_strip(next)->strip.tasks == graph_[scan.operands[0]].shape[0];
    return is_by_row ? buffer(scan.operands[2]) : -1;
  }

  /// What a loop does not change comes before the loop, whose own step is added last.
  void add_step(ir::NodeId owner, ComputeStep step) {
    if (repeated_[owner] && !graph_[owner].is<ir::Carried>()) {
      loop_.body.push_back(std::move(step));
    } else {
      program_.steps.emplace_back(std::move(step));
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
    // A repair's condition, and what it guards, serve only a kernel that comes after the strip. So they wait for it.
    const bool waits = conditions_[id] >= 0 || std::ranges::count(conditions_, id) > 0;
    const auto is_in_strip = [&](ir::NodeId input) { return writer_in_strip(input) != nullptr; };
    for (Draft& draft : fusion_.kernels[id]) {
      if (draft.strip.number != 0 || draft.condition >= 0) continue;
      if (!waits && std::ranges::any_of(draft.inputs, is_in_strip)) close_strip();
      append(step, step_of(id, draft));
    }
    if (!step.parts.empty() && waits) {
      after_strip_.push_back(only_if(conditions_[id], std::move(step)));
    } else if (!step.parts.empty()) {
      add_step(id, std::move(step));
    }
    for (Draft& draft : fusion_.kernels[id]) {
      if (draft.strip.number == 0) continue;
      if (!continues_strip(draft)) close_strip();
      strip_.push_back({id, &draft});
    }
    for (Draft& draft : fusion_.kernels[id]) {
      if (draft.condition < 0) continue;
      close_strip();
      std::ranges::move(std::exchange(after_strip_, {}), std::back_inserter(program_.steps));
      program_.steps.push_back(only_if(draft.condition, step_of(id, draft)));
    }
  }

  [[nodiscard]] Step only_if(ir::NodeId condition, ComputeStep step) const {
    if (condition >= 0) {
      step.condition = buffer(condition);
      step.flops = 0;
    }
    return step;
  }

  struct StripKernel {
    ir::NodeId owner = 0;
    Draft* draft = nullptr;
  };

  [[nodiscard]] const Draft* writer_in_strip(ir::NodeId id) const {
    const auto writer = std::ranges::find(strip_, id, &StripKernel::owner);
    return writer == strip_.end() ? nullptr : writer->draft;
  }

  /// Whether one kernel of the open strip writes all of the node, each task its own share.
  [[nodiscard]] bool is_written_by_task(ir::NodeId id) const {
    const Draft& writer = *writer_in_strip(id);
    const bool is_whole = !graph_[id].is<ir::Assemble>() || graph_[id].operands.size() == 1;
    return is_whole && within_task(writer, graph_[id], writer.kernel.destination);
  }

  [[nodiscard]] bool continues_strip(const Draft& draft) const {
    if (strip_.empty() || strip_.front().draft->strip != draft.strip) return false;
    for (std::size_t i = 0; i < draft.inputs.size(); ++i) {
      const ir::NodeId input = draft.inputs[i];
      if (writer_in_strip(input) != nullptr && !(is_written_by_task(input) && reads_within_task(draft, graph_, i)))
        return false;
    }
    return true;
  }

  /// A strip's step is held back until something needs it, so that what its later kernels read from outside comes
  /// first.
  void close_strip(BufferId needed_tasks = -1) {
    if (strip_.empty()) return;
    for (const auto& [owner, writer] : strip_) {
      const auto reads = [id = owner](const StripKernel& other) {
        return std::ranges::count(other.draft->inputs, id) > 0;
      };
      if (std::ranges::count_if(strip_, reads) == readers_[owner] && is_written_by_task(owner))
        program_.buffers[buffer_of_[owner]] = {Buffer::Kind::Local, graph_[owner].bytes() / writer->strip.tasks};
    }
    ComputeStep step{.is_strip = true, .needed_tasks = needed_tasks};
    const ir::NodeId last = strip_.back().owner;
    for (const auto& [owner, draft] : std::exchange(strip_, {})) append(step, step_of(owner, *draft));
    add_step(last, std::move(step));
  }

  ComputeStep step_of(ir::NodeId owner, Draft& draft) {
    const ir::Node& node = graph_[owner];
    ComputeStep step{.cycles = estimate_cycles(draft.kernel, target_),
                     .work = (node.is<ir::Scatter>() ? graph_[node.operands[1]] : node).count(),
                     .origins = {node.origin}};
    for (const auto& site : draft.sites) {
      const ir::Node& inlined = graph_[site.first];
      step.origins.push_back(inlined.origin);
      if (inlined.is_contraction()) step.flops += 2 * count_products(inlined);
      if (inlined.count().typical() > step.work.typical()) step.work = inlined.count();
    }
    step.parts.emplace_back(call_of(owner, draft));
    return step;
  }

  /// Of a contraction, or of a node in its tile.
  [[nodiscard]] Size count_products(const ir::Node& node) const {
    const auto* op = node.as<ir::Pointwise>();
    if (op != nullptr && ir::traits(op->op).products > 0) return node.count() * ir::traits(op->op).products;
    Size most = node.count();
    for (const ir::NodeId operand : node.operands) {
      const Size count = graph_[operand].is<ir::Pointwise, ir::Reduce>() ? count_products(graph_[operand]) : 0;
      if (count.typical() > most.typical()) most = count;
    }
    return most;
  }

  /// A local buffer holds one task's share of its node.
  void localize(const Draft& draft, ir::NodeId id, Affine& index) const {
    if (program_.buffers[buffer_of_[id]].kind != Buffer::Kind::Local) return;
    const std::optional<Affine> local = within_task(draft, graph_[id], index);
    if (!local) throw ir::InternalError("a task of a strip uses another's elements");
    index = *local;
  }

  [[nodiscard]] KernelCall::Argument argument(ir::NodeId id, Size element) const {
    const Motion motion = motions_.contains(id) ? motions_.at(id) : Motion{};
    return {buffer_of_[id], motion.first + element * ir::size_of(graph_[id].dtype), motion.per_turn};
  }

  /// Moves constant offsets out of the kernel and into its arguments, so that more kernels come out the same.
  KernelCall call_of(ir::NodeId owner, Draft& draft) {
    Kernel& kernel = draft.kernel;
    KernelCall call{static_cast<std::int32_t>(program_.kernels.size()), kernel.tasks()};
    localize(draft, owner, kernel.destination);
    const Size written_from = std::exchange(kernel.destination.constant, 0);
    call.arguments.push_back(argument(owner, written_from));
    for (const ir::NodeId input : draft.inputs) {
      const auto loads_input = [&](const Instr& instr) {
        return instr.kind == Instr::Kind::Load && instr.number == std::ssize(call.arguments);
      };
      const Size first = std::ranges::find_if(kernel.body, loads_input)->index.constant;
      const Size bytes = motions_.contains(input) ? graph_[input].bytes() : program_.buffers[buffer_of_[input]].bytes;
      for (Instr& instr : kernel.body) {
        if (!loads_input(instr)) continue;
        localize(draft, input, instr.index);
        instr.may_overread = can_overread(kernel, instr.index, bytes / ir::size_of(instr.dtype));
        instr.index.constant -= first;
      }
      call.arguments.push_back(argument(input, first));
    }
    call.sizes = variable_sizes(kernel);
    program_.kernels.push_back(std::move(kernel));
    return call;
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
      if (counter.kind != Instr::Kind::Counter || term.coefficient < 0) continue;
      highest += term.coefficient * (ir::round_up(counter.extent, kernel.loops[counter.number].lanes) - counter.extent);
    }
    return has_tail && generally_at_most(highest, elements - 1);
  }

  const ir::Graph& graph_;
  const ir::Target& target_;
  Fusion fusion_;
  std::vector<ir::NodeId> conditions_;
  std::vector<bool> repeated_;
  std::vector<BufferId> buffer_of_;
  /// By node: how many kernels, steps and outputs read its buffer.
  std::vector<int> readers_;
  /// The kernels of the strip whose step is still to be added.
  std::vector<StripKernel> strip_;
  std::vector<Step> after_strip_;
  std::map<ir::NodeId, std::size_t> aten_step_of_;
  /// For each loop's next state, its `Carried`.
  std::map<ir::NodeId, ir::NodeId> state_before_;
  std::map<ir::NodeId, Motion> motions_;
  /// The loop whose step is still to be added.
  LoopStep loop_;
  Program program_;
};

}  // namespace

Program lower(const ir::Graph& graph, const ir::Target& target, std::span<const ir::StorageId> output_storages) {
  Program program = ProgramBuilder(graph, target).build();
  const bool has_backward = save_for_backward(program);
  elide_copies(program);
  if (!has_backward) {
    write_in_place(program, output_storages);
    overwrite_at_the_end(program, output_storages);
  }
  merge_parallel_products(program);
  share_kernels(program);
  reuse_buffers(program);
  return program;
}

Program specialize(Program program, ir::SizeValues& sizes) {
  const auto settle = [&](Size& size) { size = sizes(size); };
  const ir::Overloaded settle_part{
      [&](KernelCall& call) {
        settle(call.tasks);
        for (auto& argument : call.arguments) {
          settle(argument.byte_offset);
          settle(argument.bytes_per_turn);
        }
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
  for_each_compute_step(program, [&](ComputeStep& step) {
    for (auto& part : step.parts) std::visit(settle_part, part);
    step.cycles *=
        static_cast<double>(sizes(step.work)) / static_cast<double>(std::max<std::int64_t>(step.work.typical(), 1));
    settle(step.work);
    settle(step.flops);
  });
  for (Step& step : program.steps) {
    if (auto* loop = std::get_if<LoopStep>(&step)) settle(loop->turns);
  }
  reuse_buffers(program);
  return program;
}

}  // namespace kiln::lower
