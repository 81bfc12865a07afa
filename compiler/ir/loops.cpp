#include "compiler/ir/loops.h"

namespace kiln::ir {

Value carry(Value initial, Size turns) { return make(Carried{turns}, initial.shape(), {initial}); }

Value at_turn(Value state, Value rows, bool backwards) {
  return make(Turn{backwards}, {rows.shape().begin() + 1, rows.shape().end()}, {storable(rows), state});
}

Value scan(Value state, Value next, std::optional<Value> needed) {
  const bool has_buffer = next.node().is<Assemble>() && next.node().operands.size() == 1;
  std::vector<Value> operands{state, has_buffer ? next : stored(next)};
  // If the turn is a strip, that ends here.
  state.graph().strip = {};
  if (needed) operands.push_back(storable(*needed));
  Sizes shape = state.shape();
  shape.insert(shape.begin(), state.node().as<Carried>()->turns + 1);
  return make(Scan{}, shape, operands);
}

}  // namespace kiln::ir
