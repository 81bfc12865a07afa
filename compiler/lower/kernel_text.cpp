#include <algorithm>

#include "compiler/ir/text.h"
#include "compiler/lower/kernel.h"

namespace kiln::lower {
namespace {

using std::to_string;
using Kind = Instr::Kind;

/// Writes a formula as its number among the kernel's, so that kernels which differ only in their formulas are one.
class KernelPrinter {
 public:
  explicit KernelPrinter(const Kernel& kernel) {
    for (std::size_t i = 0; i < kernel.loops.size(); ++i) {
      const Loop& loop = kernel.loops[i];
      if (loop.is_ragged) {
        write("L", i, ": ragged\n");
        continue;
      }
      write("L", i, ": ", loop.extent, " lanes ", loop.lanes, " by ", loop.vector_width, " rows ", loop.rows,
            " unroll ", loop.unroll, " chains ", loop.chains);
      if (loop.block > 0) write(" block ", loop.block);
      if (loop.loads_by_lane) write(" by lane");
      write(loop.has_rolled_epilogue ? " rolled\n" : "\n");
    }
    for (std::int32_t i = 0; i < std::ssize(kernel.nest); ++i) {
      const Level& level = kernel.nest[i];
      write(i < kernel.task_levels ? "task L" : "for L", level.loop, " ", level.count, " step ", level.step);
      write((kernel.ordered & loop_bit(level.loop)) != 0 ? " in order\n" : "\n");
    }
    for (std::size_t i = 0; i < kernel.body.size(); ++i) {
      const Instr& instr = kernel.body[i];
      write("  %", i, " = ", ir::name_of(instr.dtype), " ");
      write_operation(instr);
      for (const InstrId operand : instr.operands) write(" %", operand);
      write("\n");
    }
    if (kernel.is_cold) write("  cold\n");
    if (const auto& prefetch = kernel.prefetch)
      write("  prefetch %", prefetch->load, " + ", prefetch->elements, " from level ", prefetch->level, "\n");
    if (const auto& tasks = kernel.index_tasks) write("  ", tasks->count, " tasks by %", tasks->clamp, "\n");
    if (kernel.journal.parameter > 0) write("  journal p", kernel.journal.parameter, kernel.journal.position, "\n");
    write("  ", kernel.combine ? ir::traits(*kernel.combine).name : "store", " p0", kernel.destination, " %",
          kernel.value, "\n");
  }

  std::string text;
  ir::Sizes variables;

 private:
  void write(const auto&... parts) { (append(parts), ...); }
  void append(std::string_view words) { text += words; }
  void append(std::integral auto number) { text += to_string(number); }

  void append(Size size) {
    if (size.is_constant()) return append(size.fixed());
    const auto place = std::ranges::find(variables, size) - variables.begin();
    if (place == std::ssize(variables)) variables.push_back(size);
    write("$", place);
  }

  void append(const Affine& index) {
    write("(", index.constant);
    for (const auto& term : index.terms) write(" + ", term.coefficient, "*%", term.instr);
    write(")");
  }

  void write_operation(const Instr& instr) {
    switch (instr.kind) {
      case Kind::Counter:
        return write("counter L", instr.number);
      case Kind::Constant:
        return write(ir::to_text(instr.value));
      case Kind::Parameter:
        return write("parameter ", instr.number);
      case Kind::Index:
        return write(instr.index);
      case Kind::Quotient:
        return write(instr.index, " / ", instr.divisor);
      case Kind::Remainder:
        return write(instr.index, " mod ", instr.divisor);
      case Kind::Clamp:
        return write("clamp below ", instr.extent);
      case Kind::Load:
        if (instr.lookahead > 0) write("prefetch ", instr.lookahead, " ahead and ");
        return write("load p", instr.number, instr.index, instr.may_overread ? " padded" : "");
      case Kind::Scalar:
        return write(ir::traits(instr.op).name);
      case Kind::Pick:
        return write("pick ", instr.index);
      case Kind::Running:
        return write("running ", ir::traits(instr.op).name);
      case Kind::Reduce:
        write("reduce ", ir::traits(instr.op).name, " over");
        for (const LoopId loop : instr.over) write(" L", loop);
    }
  }
};

}  // namespace

ir::Sizes variable_sizes(const Kernel& kernel) { return KernelPrinter(kernel).variables; }

std::string to_text(const Kernel& kernel) { return KernelPrinter(kernel).text; }

}  // namespace kiln::lower
