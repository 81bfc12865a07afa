#include <algorithm>
#include <string>

#include "compiler/ir/graph.h"
#include "compiler/ir/internal_error.h"
#include "compiler/ir/overloaded.h"
#include "compiler/ir/text.h"

namespace kiln::ir {
namespace {

/// With formulas, each comparison here becomes an assumption, so what is verified holds at every size that is served.
bool stays_within(const Placement& layout, Size count) {
  if (layout.sizes.size() != layout.strides.size()) return false;
  return std::ranges::all_of(layout.sizes, [](Size size) { return size >= 0; }) && layout.begin() >= 0 &&
         layout.end() <= count;
}

bool conversion_is_valid(ScalarOp op, DType from, DType to) {
  const auto is_between = [&](const auto& is_other) {
    return (from == DType::Float32 && is_other(to)) || (to == DType::Float32 && is_other(from));
  };
  if (op == ScalarOp::Bits) return is_between([](DType dtype) { return dtype == DType::Int32; });
  return is_between(is_half) || (op == ScalarOp::Cast && has_kernels(from) && has_kernels(to));
}

bool pointwise_is_valid(const Graph& graph, const Node& node, ScalarOp op) {
  const ScalarOpTraits& info = traits(op);
  if (std::ssize(node.operands) != info.arity) return false;
  const DType common = graph[node.operands.back()].dtype;
  for (std::size_t i = 0; i < node.operands.size(); ++i) {
    const Node& operand = graph[node.operands[i]];
    const DType expected = op == ScalarOp::Select && i == 0        ? DType::Bool
                           : op == ScalarOp::DotWidePairs && i < 2 ? DType::Float32
                                                                   : common;
    if (operand.shape != node.shape || operand.dtype != expected) return false;
  }
  if (node.is_cast() || op == ScalarOp::Bits) return conversion_is_valid(op, common, node.dtype);
  if (!has_kernels(common) || (info.library && !is_float(common)) || (info.products > 0 && common != DType::Int32))
    return false;
  return node.dtype == info.gives.value_or(common);
}

/// For a `Gather` or a `Scatter`, whose last operands are the indices, into an array of `count` elements.
bool indices_are_valid(const Graph& graph, const Node& node, const auto& op, Size count) {
  Placement reach = op.layout;
  for (std::size_t i = 0; i < op.axes.size(); ++i) {
    const Node& index = graph[node.operands[node.operands.size() - op.axes.size() + i]];
    if (index.dtype != DType::Int64 || index.shape != op.layout.sizes || op.axes[i].extent < 1) return false;
    reach.sizes.push_back(op.axes[i].extent);
    reach.strides.push_back(op.axes[i].stride);
  }
  return stays_within(reach, count);
}

/// Whether `rows` holds `count` arrays like `row`.
bool has_rows(const Node& rows, Size count, const Node& row) {
  return rows.dtype == row.dtype && rows.count() == count * row.count();
}

bool scan_is_valid(const Graph& graph, const Node& node) {
  if (node.operands.size() < 2 || node.operands.size() > 3 || !graph[node.operands[0]].is<Carried>()) return false;
  const Node& state = graph[node.operands[0]];
  const Node& next = graph[node.operands[1]];
  const Size turns = state.as<Carried>()->turns;
  const Node& needed = graph[node.operands.back()];
  return next.is<Assemble>() && next.operands.size() == 1 && !graph[next.operands[0]].is<Constant>() &&
         has_rows(next, 1, state) && has_rows(node, turns + 1, state) &&
         (node.operands.size() == 2 ||
          (needed.dtype == DType::Int64 && needed.count() == turns && !state.shape.empty() &&
           !graph[graph.under_reshapes(node.operands[2])].is<View>()));
}

/// Only kernels can follow a buffer that moves from turn to turn.
void verify_loops(const Graph& graph) {
  const std::vector<bool> repeated = find_repeated(graph);
  NodeId open = -1;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.is<Carried>()) {
      check(open < 0, "loops nest");
      open = id;
    } else if (node.is<Scan>()) {
      check(node.operands[0] == open && repeated[node.operands[1]] &&
                (node.operands.size() == 2 || !repeated[node.operands[2]]),
            "a scan does not end its loop");
      open = -1;
    } else if (repeated[id]) {
      check(open >= 0 && !node.is<Aten, Guard, Scatter, Update, Repair, Reinterpret>(), "a node cannot be repeated");
      check(!node.is<Turn>() || !repeated[node.operands[0]], "the rows of a turn change within the loop");
    }
  }
  check(open < 0, "a loop has no end");
}

bool is_valid(const Graph& graph, const Node& node) {
  const std::size_t arity = node.operands.size();
  const auto operand = [&](std::size_t i) -> const Node& { return graph[node.operands[i]]; };
  const auto is_storable = [&](NodeId id) { return !graph[graph.under_reshapes(id)].is<View>(); };
  const auto is_flag = [&](NodeId id) {
    return graph[id].dtype == DType::Bool && graph[id].count() == 1 && is_storable(id);
  };
  const auto is_piece = [&](const Node& piece, const Placement& layout) {
    return piece.dtype == node.dtype && piece.shape == layout.sizes && stays_within(layout, node.count());
  };
  return std::visit(
      Overloaded{
          [&](const Source&) { return arity == 0; },
          [&](const Folded&) { return arity == 0; },
          [&](const Constant& op) {
            return arity == 0 && std::holds_alternative<double>(op.value) == is_float(node.dtype);
          },
          [&](const Iota&) { return arity == 0 && node.dtype == DType::Int64; },
          [&](const View& op) {
            return arity == 1 && operand(0).dtype == node.dtype && op.layout.sizes == node.shape &&
                   stays_within(op.layout, operand(0).count());
          },
          [&](const Pointwise& op) { return pointwise_is_valid(graph, node, op.op); },
          [&](const Reduce& op) {
            return arity == 1 && operand(0).dtype == node.dtype && operand(0).count() == node.count() * op.extent;
          },
          [&](const RaggedReduce&) {
            const auto is_bound = [&](const Node& x) { return x.dtype == DType::Int64 && x.shape == node.shape; };
            return arity == 3 && node.shape.size() == 2 && operand(0).dtype == node.dtype &&
                   operand(0).shape.size() == 2 && operand(0).shape[1] == node.shape[1] && is_bound(operand(1)) &&
                   is_bound(operand(2));
          },
          [&](const Prefix& op) {
            return arity == 1 && operand(0).dtype == node.dtype && operand(0).shape == node.shape && op.dim >= 0 &&
                   op.dim < std::ssize(node.shape) && node.shape[op.dim] != 1;
          },
          [&](const MatMul&) {
            if (arity != 2 || node.shape.size() != 3 || operand(0).shape.size() != 3) return false;
            if (operand(1).shape.size() != 3 || node.shape[0] % operand(1).shape[0] != 0) return false;
            const Size depth = operand(0).shape[2];
            return operand(0).shape == Sizes{node.shape[0], node.shape[1], depth} &&
                   operand(1).shape == Sizes{operand(1).shape[0], depth, node.shape[2]} &&
                   operand(0).dtype == operand(1).dtype &&
                   node.dtype == (is_float(operand(0).dtype) ? operand(0).dtype : DType::Float32);
          },
          [&](const Decoded&) { return arity == 1 && operand(0).dtype == DType::Int32 && node.shape.size() == 2; },
          [&](const Stack&) {
            return !node.shape.empty() && node.shape[0] == arity && std::ranges::all_of(node.operands, [&](NodeId id) {
              return graph[id].dtype == node.dtype &&
                     graph[id].shape == Sizes(node.shape.begin() + 1, node.shape.end());
            });
          },
          [&](const Gather& op) {
            return arity == op.axes.size() + 1 && op.layout.sizes == node.shape && operand(0).dtype == node.dtype &&
                   indices_are_valid(graph, node, op, operand(0).count());
          },
          [&](const Scatter& op) {
            return arity == op.axes.size() + 2 && operand(0).bytes() == node.bytes() && is_storable(node.operands[0]) &&
                   is_piece(operand(1), op.layout) && indices_are_valid(graph, node, op, node.count());
          },
          [&](const Assemble& op) {
            if (arity != op.pieces.size()) return false;
            for (std::size_t i = 0; i < arity; ++i) {
              if (!is_piece(operand(i), op.pieces[i])) return false;
            }
            return true;
          },
          [&](const Update&) {
            return arity == 1 && operand(0).bytes() == node.bytes() && is_storable(node.operands[0]);
          },
          [&](const Repair&) {
            const auto is_alike = [&](const Node& x) { return x.dtype == node.dtype && x.shape == node.shape; };
            return arity == 3 && is_alike(operand(0)) && is_alike(operand(1)) && is_flag(node.operands[2]);
          },
          [&](const Reinterpret&) {
            return arity == 1 && node.bytes() <= operand(0).bytes() && is_storable(node.operands[0]);
          },
          [&](const Aten& op) {
            return arity == op.storages.size() && std::ranges::all_of(node.operands, is_storable);
          },
          [&](const AtenResult&) { return arity == 1 && operand(0).is<Aten>(); },
          [&](const Guard&) { return arity == 1 && is_flag(node.operands[0]); },
          [&](const Handover&) { return std::ranges::all_of(node.operands, is_storable); },
          [&](const FilterGradient&) { return arity == 2; },
          [&](const Carried& op) {
            return arity == 1 && op.turns >= 1 && is_piece(operand(0), Placement::row_major(node.shape));
          },
          [&](const Turn&) {
            return arity == 2 && operand(1).is<Carried>() && is_storable(node.operands[0]) &&
                   has_rows(operand(0), operand(1).as<Carried>()->turns, node);
          },
          [&](const Scan&) { return scan_is_valid(graph, node); },
          // A layer is verified as the primitives that it becomes.
          [&](const auto& /*layer*/) { return arity >= 2; },
      },
      node.op);
}

}  // namespace

void verify(const Graph& graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const bool ordered =
        std::ranges::all_of(node.operands, [&](NodeId operand) { return operand >= 0 && operand < id; });
    if (!ordered || !is_valid(graph, node))
      throw InternalError("invalid node %" + std::to_string(id) + " = " + to_text(node));
  }
  verify_loops(graph);
  for (const NodeId output : graph.outputs) {
    check(output >= 0 && output < graph.size(), "an output is not a node of the graph");
    check(!graph[graph.under_reshapes(output)].is<View>(), "an output is a view");
  }
}

}  // namespace kiln::ir
