#include <algorithm>

#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace {

/// The ops that give a copy where they cannot give a view. Its layout and dtype were observed.
Results copy_as_recorded(OpCall& call) { return reshape(call.self(), call.result_shape()); }

Results copy_from_source(OpCall& call) {
  return broadcast_to(call.operand("src", call.result_dtype()), call.result_shape());
}

Value joined(const OpCall& call, std::int64_t dim, bool new_dimension = false) {
  std::vector<Value> pieces = call.tensors("tensors");
  for (Value& piece : pieces) piece = cast(new_dimension ? unsqueeze(piece, dim) : piece, call.result_dtype());
  return concat(pieces, dim);
}

/// `hstack` and its like, where the pieces already have the dimension to join along.
Decomposition joining_along(std::int64_t dim) {
  return [dim](OpCall& c) {
    for (const Value& piece : c.tensors("tensors")) support_only(piece.rank() > std::max<std::int64_t>(dim, 1));
    return joined(c, dim);
  };
}

Value flipped(Value x, const Dims& dims) {
  if (x.rank() == 0) return x;
  ir::Placement layout = ir::Placement::row_major(x.shape());
  for (const std::int64_t d : dims) {
    layout.offset += layout.strides[x.dim(d)] * (x.size(d) - 1);
    layout.strides[x.dim(d)] *= -1;
  }
  return view(x, layout);
}

Results quarter_turns(OpCall& call) {
  const Dims plane = call.integers("dims");
  Value x = call.self();
  for (std::int64_t turns = call.integer("k") & 3; turns > 0; --turns) {
    x = transpose(flipped(x, {plane.at(1)}), plane.at(0), plane.at(1));
  }
  return x;
}

Results roll(OpCall& call) {
  const Dims dims = call.integers("dims");
  const Sizes shifts = call.sizes("shifts");
  Value x = dims.empty() ? reshape(call.self(), {call.self().count()}) : call.self();
  for (std::size_t i = 0; i < shifts.size(); ++i) {
    const std::int64_t dim = dims.empty() ? 0 : dims.at(i);
    const Size size = x.size(dim);
    const Size moved = shifts[i] % size;
    if (moved > 0) x = ir::concat({slice(x, dim, size - moved, moved), slice(x, dim, 0, size - moved)}, dim);
  }
  return reshape(x, call.result_shape());
}

/// Repeats `x` up to the result's size: as a whole, or each element where it stands.
Value repeated(Value x, const Sizes& shape, bool elementwise) {
  while (x.rank() < std::ssize(shape)) x = unsqueeze(x, 0);
  const Sizes strides = ir::strides_in_order(x.shape());
  ir::Placement layout;
  for (std::int64_t d = 0; d < x.rank(); ++d) {
    const Size times = shape[d] / x.size(d);
    layout.sizes.insert(layout.sizes.end(), {elementwise ? x.size(d) : times, elementwise ? times : x.size(d)});
    layout.strides.insert(layout.strides.end(),
                          {elementwise ? strides[d] : Size(0), elementwise ? Size(0) : strides[d]});
  }
  return reshape(view(x, layout), shape);
}

Results repeat_elements(OpCall& call) {
  support_only(!call.is_tensor("repeats"));
  return repeated(call.has("dim") ? call.self() : reshape(call.self(), {call.self().count()}), call.result_shape(),
                  true);
}

/// `pad` lists the amounts before and after each dimension, from the last one. A negative amount crops.
Results pad_edges(OpCall& call) {
  const Sizes amounts = call.sizes("pad");
  const std::string_view mode = call.has("mode") ? call.text("mode") : "constant";
  Value x = call.self();
  Sizes before(x.shape().size(), 0);
  Sizes after = before;
  for (std::int64_t i = 0; i < std::ssize(amounts) / 2; ++i) {
    const std::int64_t dim = x.rank() - 1 - i;
    const Size low = amounts[2 * i];
    const Size high = amounts[2 * i + 1];
    const Size size = x.size(dim);
    if (mode == "constant") {
      const Size kept = size + min(low, 0) + min(high, 0);
      support_only(kept > 0);
      x = slice(x, dim, max(-low, 0), kept);
      before[dim] = max(low, 0);
      after[dim] = max(high, 0);
      continue;
    }
    // A gather clamps its indices, which is all that "replicate" needs.
    support_only(low >= 0 && high >= 0);
    Value indices = iota(x.graph(), {low + size + high}) - low;
    if (mode == "reflect") indices = size - 1 - abs(size - 1 - abs(indices));
    if (mode == "circular") indices = pointwise(ScalarOp::Rem, {indices + size, size});
    x = index_select(x, dim, indices);
  }
  if (!call.has("value")) return pad(x, before, after, 0.0);
  const auto* fill = call.operand("value", x.dtype()).node().as<ir::Constant>();
  if (fill == nullptr) throw Unsupported();
  return pad(x, before, after, fill->value);
}

/// The gradient of a slice from `start`, or of one index: zeros, but for that part.
Value among_zeros(const OpCall& call, Value part, Size start) {
  const std::int64_t dim = part.dim(call.integer("dim"));
  const Size size = call.result_shape().at(dim);
  Sizes before(part.shape().size(), 0);
  Sizes after = before;
  before[dim] = start < 0 ? max(start + size, 0) : start;
  after[dim] = size - before[dim] - part.size(dim);
  return pad(part, before, after, 0.0);
}

Results slice_gradient(OpCall& call) {
  support_only(call.size("step") == 1);
  return among_zeros(call, call.tensor("grad_output"), call.size("start"));
}

Results select_gradient(OpCall& call) {
  return among_zeros(call, unsqueeze(call.tensor("grad_output"), call.integer("dim")), call.size("index"));
}

/// Views `x` as `split`, permutes that, and gives it the result's shape.
Value rearranged(const OpCall& call, const Sizes& split, const Dims& order) {
  return reshape(permute(reshape(call.self(), split), order), call.result_shape());
}

Results shuffle_channels(OpCall& call) {
  const Value x = call.self();
  const std::int64_t groups = call.integer("groups");
  return rearranged(call, {x.size(0), groups, x.size(1) / groups, x.count() / x.size(0) / x.size(1)}, {0, 2, 1, 3});
}

Results shuffle_pixels(OpCall& call) {
  const Value x = call.self();
  const std::int64_t r = call.integer("upscale_factor");
  return rearranged(call, {x.count() / (r * r * x.size(-2) * x.size(-1)), r, r, x.size(-2), x.size(-1)},
                    {0, 3, 1, 4, 2});
}

Results unshuffle_pixels(OpCall& call) {
  const Value x = call.self();
  const std::int64_t r = call.integer("downscale_factor");
  return rearranged(call, {x.count() / (x.size(-2) * x.size(-1)), x.size(-2) / r, r, x.size(-1) / r, r},
                    {0, 2, 4, 1, 3});
}

Results differences(OpCall& call) {
  support_only(call.integer("n") == 1);
  const std::int64_t dim = call.integer("dim");
  std::vector<Value> pieces;
  for (const std::string_view name : {"prepend", "self", "append"}) {
    if (call.has(name)) pieces.push_back(call.operand(name, call.result_dtype()));
  }
  const Value x = concat(pieces, dim);
  const Size length = x.size(dim) - 1;
  return pointwise(x.dtype() == DType::Bool ? ScalarOp::Xor : ScalarOp::Sub,
                   {slice(x, dim, 1, length), slice(x, dim, 0, length)});
}

}  // namespace

OpTable movement_ops() {
  OpTable table{
      {"copy", copy_from_source},
      {"cat", [](OpCall& c) { return joined(c, c.integer("dim")); }},
      {"stack", [](OpCall& c) { return joined(c, c.integer("dim"), /*new_dimension=*/true); }},
      {"vstack", joining_along(0)},
      {"hstack", joining_along(1)},
      {"dstack", joining_along(2)},
      {"flip", [](OpCall& c) { return flipped(c.self(), c.integers("dims")); }},
      {"flipud", [](OpCall& c) { return flipped(c.self(), {0}); }},
      {"fliplr", [](OpCall& c) { return flipped(c.self(), {1}); }},
      {"rot90", quarter_turns},
      {"roll", roll},
      {"repeat", [](OpCall& c) { return repeated(c.self(), c.result_shape(), false); }},
      {"repeat_interleave", repeat_elements},
      {"pad", pad_edges},
      {"constant_pad_nd", pad_edges},
      {"channel_shuffle", shuffle_channels},
      {"pixel_shuffle", shuffle_pixels},
      {"pixel_unshuffle", unshuffle_pixels},
      {"diff", differences},
      {"slice_backward", slice_gradient},
      {"select_backward", select_gradient},
  };
  // The in-place forms count as writes even where they drop nothing. One that draws never gets here.
  for (const std::string_view name : {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}) {
    table.emplace(name, [](OpCall& c) {
      support_only(!c.flag("train") || c.real("p") == 0);
      return c.tensor(c.has("self") ? "self" : "input");
    });
  }
  add_aliases(table, {{"concat", "cat"}, {"concatenate", "cat"}});
  add_aliases(table, {{"tile", "repeat"}, {"row_stack", "vstack"}, {"column_stack", "hstack"}});
  for (const std::string_view name : {"clone", "contiguous", "reshape", "reshape_as", "flatten", "ravel", "to",
                                      "_to_copy", "type_as", "lift_fresh_copy"}) {
    table.emplace(name, copy_as_recorded);
  }
  return table;
}

}  // namespace kiln::decompose
