#include "compiler/lower/kernel.h"

#include <algorithm>

namespace kiln::lower {

using Kind = Instr::Kind;

void Affine::add(const Affine& other, Size factor) {
  constant += other.constant * factor;
  for (const Term& term : other.terms) {
    auto place = std::ranges::lower_bound(terms, term.instr, {}, &Term::instr);
    if (place == terms.end() || place->instr != term.instr) place = terms.insert(place, {term.instr, 0});
    place->coefficient += term.coefficient * factor;
    if (place->coefficient == 0) terms.erase(place);
  }
}

bool Affine::operator<(const Affine& other) const {
  if (constant != other.constant) return sorts_before(constant, other.constant);
  return std::ranges::lexicographical_compare(terms, other.terms, [](const Term& a, const Term& b) {
    return a.instr != b.instr ? a.instr < b.instr : sorts_before(a.coefficient, b.coefficient);
  });
}

LoopSet Instr::own_loops() const {
  LoopSet set = 0;
  for (const LoopId loop : over) set |= loop_bit(loop);
  return set;
}

Size Loop::tiles() const {
  const Size fewest = ceil_div(extent, lanes * rows);
  // A large tile must fit whole.
  return extent.is_constant() || rows == 1 ? fewest : max(fewest, min(2, ceil_div(extent, fewer_rows())));
}

Size Kernel::tasks() const {
  if (index_tasks) return index_tasks->count;
  Size count = 1;
  for (std::int32_t level = 0; level < task_levels; ++level) count *= nest[level].count;
  return count;
}

double Kernel::iterations(LoopSet set) const {
  double count = 1;
  for (LoopId loop = 0; loop < std::ssize(loops); ++loop) {
    if ((set & loop_bit(loop)) != 0) count *= static_cast<double>(loops[loop].extent.typical());
  }
  return count;
}

LoopSet Kernel::loops_of(const Affine& index) const {
  LoopSet set = 0;
  for (const auto& term : index.terms) set |= body[term.instr].loops;
  return set;
}

Size Kernel::lowest(const Affine& index) const {
  Size value = index.constant;
  for (const auto& term : index.terms) {
    if (term.coefficient < 0) value += term.coefficient * (body[term.instr].extent - 1);
  }
  return value;
}

Size Kernel::highest(const Affine& index) const {
  Size value = index.constant;
  for (const auto& term : index.terms) {
    if (term.coefficient >= 0) value += term.coefficient * (body[term.instr].extent - 1);
  }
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
      const bool aligned =
          counter.coefficient == 1 && lanes > 1 && instr.divisor.is_constant() && instr.divisor % lanes == 0;
      if (!aligned || body[counter.instr].kind != Kind::Counter) return std::nullopt;
    }
    if (instr.kind == Kind::Quotient) continue;
    if (!term.coefficient.is_constant()) return std::nullopt;
    total += term.coefficient.fixed();
  }
  return total;
}

}  // namespace kiln::lower
