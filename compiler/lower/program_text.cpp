#include <array>

#include "compiler/ir/overloaded.h"
#include "compiler/ir/text.h"
#include "compiler/lower/program.h"

namespace kiln::lower {
namespace {

std::string buffer_text(const Program& program, BufferId id) {
  constexpr std::array kKinds{"source", "written", "folded", "arena", "tape", "local", "output", "aten"};
  const Buffer& buffer = program.buffers[id];
  return " b" + std::to_string(id) + "(" + kKinds.at(static_cast<std::size_t>(buffer.kind)) + " " +
         std::to_string(buffer.place) + ")";
}

}  // namespace

std::string to_text(const Program& program) {
  std::string text = "arena of " + std::to_string(program.arena_bytes) + " bytes\n";
  const auto name = [&](BufferId id) { return buffer_text(program, id); };
  const ir::Overloaded print_part{
      [&](const KernelCall& call) {
        text += "kernel";
        for (const auto& argument : call.arguments) {
          text += name(argument.buffer) + "+" + to_text(argument.byte_offset);
          if (argument.bytes_per_turn != 0) text += "+turn*(" + to_text(argument.bytes_per_turn) + ")";
        }
        for (const Size size : call.sizes) text += " $=" + to_text(size);
        for (const std::int64_t bits : call.numbers) text += " bits=" + std::to_string(bits);
        text += "\n" + to_text(program.kernels[call.kernel]);
      },
      [&](const Fill& fill) { text += "fill" + name(fill.buffer) + " " + ir::to_text(fill.layout) + "\n"; },
      [&](const Copy& copy) { text += "copy" + name(copy.to) + name(copy.from) + "\n"; },
  };
  const auto print_compute = [&](const ComputeStep& step) {
    if (step.condition >= 0) text += "if" + name(step.condition) + " ";
    if (step.needed_tasks >= 0) text += "tasks below" + name(step.needed_tasks) + " of ";
    if (step.is_strip) text += "strip of\n";
    for (const auto& part : step.parts) std::visit(print_part, part);
  };
  const ir::Overloaded print_step{
      print_compute,
      [&](const LoopStep& loop) {
        text += "loop of " + to_text(loop.turns) + " turns\n";
        for (const ComputeStep& step : loop.body) {
          text += "in each turn: ";
          print_compute(step);
        }
      },
      [&](const AtenStep& step) {
        text += "aten " + std::to_string(step.node);
        for (const auto& operand : step.operands) text += name(operand.second);
        text += " ->";
        for (const auto& result : step.results) text += name(result.second);
        text += "\n";
      },
      [&](const GuardStep& step) { text += "guard" + name(step.condition) + "\n"; },
      [&](const HandoverStep&) { text += "handover\n"; },
  };
  for (std::size_t i = 0; i < program.steps.size(); ++i) {
    text += "\nstep " + std::to_string(i) + ": ";
    std::visit(print_step, program.steps[i]);
  }
  return text;
}

}  // namespace kiln::lower
