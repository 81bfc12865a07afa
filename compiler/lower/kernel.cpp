#include "compiler/lower/kernel.h"

#include <algorithm>

#include "compiler/ir/target.h"
#include "compiler/ir/text.h"

namespace kiln::lower {
namespace {

using std::to_string;
using Kind = Instr::Kind;

std::string affine_text(const Affine& index) {
  std::string text = "(" + to_string(index.constant);
  for (const auto& term : index.terms) text += " + " + to_string(term.coefficient) + "*%" + to_string(term.instr);
  return text + ")";
}

std::string instr_text(const Instr& instr) {
  const std::string number = to_string(instr.number);
  switch (instr.kind) {
    case Kind::Counter:
      return "counter L" + number;
    case Kind::Constant:
      return ir::to_text(instr.value);
    case Kind::Index:
      return affine_text(instr.index);
    case Kind::Quotient:
      return affine_text(instr.index) + " / " + number;
    case Kind::Remainder:
      return affine_text(instr.index) + " mod " + number;
    case Kind::Clamp:
      return "clamp below " + to_string(instr.extent);
    case Kind::Load:
      return "load p" + number + affine_text(instr.index) + (instr.may_overread ? " padded" : "");
    case Kind::Scalar:
      return std::string(ir::traits(instr.op).name);
    case Kind::Pick:
      return "pick " + affine_text(instr.index);
    case Kind::Reduce:
      break;
  }
  std::string text = "reduce " + std::string(ir::traits(instr.op).name) + " over";
  for (const LoopId loop : instr.over) text += " L" + to_string(loop);
  return text;
}

}  // namespace

void Affine::add(const Affine& other, std::int64_t factor) {
  constant += other.constant * factor;
  for (const Term& term : other.terms) {
    auto place = std::ranges::lower_bound(terms, term.instr, {}, &Term::instr);
    if (place == terms.end() || place->instr != term.instr) place = terms.insert(place, {term.instr, 0});
    place->coefficient += term.coefficient * factor;
    if (place->coefficient == 0) terms.erase(place);
  }
}

std::int64_t Loop::tiles() const { return ir::ceil_div(extent, lanes * rows); }

std::int64_t Kernel::tasks() const {
  std::int64_t count = 1;
  for (std::int32_t level = 0; level < task_levels; ++level) count *= nest[level].count;
  return count;
}

double Kernel::iterations(LoopSet set) const {
  double count = 1;
  for (LoopId loop = 0; loop < std::ssize(loops); ++loop) {
    if ((set & loop_bit(loop)) != 0) count *= static_cast<double>(loops[loop].extent);
  }
  return count;
}

LoopSet Kernel::loops_of(const Affine& index) const {
  LoopSet set = 0;
  for (const auto& term : index.terms) set |= body[term.instr].loops;
  return set;
}

std::int64_t Kernel::lowest(const Affine& index) const {
  std::int64_t value = index.constant;
  for (const auto& term : index.terms)
    value += std::min<std::int64_t>(term.coefficient, 0) * (body[term.instr].extent - 1);
  return value;
}

std::int64_t Kernel::highest(const Affine& index) const {
  std::int64_t value = index.constant;
  for (const auto& term : index.terms)
    value += std::max<std::int64_t>(term.coefficient, 0) * (body[term.instr].extent - 1);
  return value;
}

std::optional<std::int64_t> Kernel::stride(const Affine& index, LoopId loop) const {
  std::int64_t total = 0;
  for (const auto& term : index.terms) {
    const Instr& instr = body[term.instr];
    if ((instr.loops & loop_bit(loop)) == 0) continue;
    if (instr.kind != Kind::Counter) {
      // A vector that starts at a multiple of its width never straddles a panel whose width is a multiple of that.
      const bool divides = instr.kind == Kind::Quotient || instr.kind == Kind::Remainder;
      if (!divides || instr.index.constant != 0 || instr.index.terms.size() != 1) return std::nullopt;
      const Affine::Term& counter = instr.index.terms.front();
      const std::int64_t lanes = loops[loop].lanes;
      const bool aligned = counter.coefficient == 1 && lanes > 1 && instr.number % lanes == 0;
      if (!aligned || body[counter.instr].kind != Kind::Counter) return std::nullopt;
    }
    if (instr.kind != Kind::Quotient) total += term.coefficient;
  }
  return total;
}

std::string to_text(const Kernel& kernel) {
  std::string text;
  for (std::size_t i = 0; i < kernel.loops.size(); ++i) {
    const Loop& loop = kernel.loops[i];
    text += "L" + to_string(i) + ": " + to_string(loop.extent) + " lanes " + to_string(loop.lanes) + " by " +
            to_string(loop.vector_width) + " rows " + to_string(loop.rows) + " unroll " + to_string(loop.unroll) + "\n";
  }
  for (std::int32_t i = 0; i < std::ssize(kernel.nest); ++i) {
    const Level& level = kernel.nest[i];
    text += (i < kernel.task_levels ? "task L" : "for L") + to_string(level.loop) + " " + to_string(level.count) +
            " step " + to_string(level.step) + "\n";
  }
  for (std::size_t i = 0; i < kernel.body.size(); ++i) {
    const Instr& instr = kernel.body[i];
    text += "  %" + to_string(i) + " = " + std::string(ir::name_of(instr.dtype)) + " " + instr_text(instr);
    for (const InstrId operand : instr.operands) text += " %" + to_string(operand);
    text += "\n";
  }
  if (const auto& prefetch = kernel.prefetch) {
    text += "  prefetch %" + to_string(prefetch->load) + " + " + to_string(prefetch->elements) + " from level " +
            to_string(prefetch->level) + "\n";
  }
  return text + "  store p0" + affine_text(kernel.destination) + " %" + to_string(kernel.value) + "\n";
}

}  // namespace kiln::lower
