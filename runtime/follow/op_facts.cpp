#include "runtime/follow/op_facts.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <string_view>

#include "compiler/decompose/op_table.h"
#include "runtime/record/arguments.h"
#include "runtime/record/op_traits.h"

namespace kiln::follow {
namespace {

using Role = record::OpTraits::Role;
using Names = std::initializer_list<std::string_view>;

bool is_one_of(std::string_view name, Names names) { return std::ranges::find(names, name) != names.end(); }

c10::TypeKind element_kind_of(const c10::Argument& formal) {
  const c10::Type* type = formal.real_type().get();
  while (!type->containedTypes().empty()) type = type->containedType(0).get();
  return type->kind();
}

bool is_of_tensors(const c10::Argument& formal) { return element_kind_of(formal) == c10::TypeKind::TensorType; }

OpFacts::Scalars scalars_of(std::string_view name, std::string_view overload) {
  if (is_one_of(name, {"add", "sub", "subtract", "rsub", "mul", "multiply", "lt", "le", "gt", "ge", "eq", "ne"}) ||
      (is_one_of(name, {"div", "divide", "true_divide"}) && !overload.ends_with("mode"))) {
    return OpFacts::Scalars::OnFloatsAndIntegers;
  }
  const bool takes_any =
      is_one_of(name, {"pow", "clamp", "clip", "clamp_min", "clamp_max", "lerp", "addcmul", "addcdiv", "masked_fill",
                       "fill", "leaky_relu", "threshold", "remainder", "fmod"});
  return takes_any ? OpFacts::Scalars::OnFloats : OpFacts::Scalars::None;
}

OpFacts::Kind kind_of(const c10::FunctionSchema& schema, const OpFacts& facts) {
  using enum OpFacts::Kind;
  const std::string_view name = decompose::table_name(schema.name());
  const Role role = record::role_of(schema);
  if (role == Role::Ignored || role == Role::Unfilled) return ReadsNoElements;
  if (name.empty() || !std::ranges::all_of(schema.returns(), is_of_tensors)) return ReadsToHost;
  if ((role != Role::Ordinary && role != Role::ShapeOnly) || schema.returns().empty() || facts.writes > 1) return Other;
  // Such a factory costs little, and its scalar is often a position that is new on every call.
  if (facts.scalar_arguments != 0 && std::ranges::none_of(schema.arguments(), is_of_tensors)) return Other;
  if (decompose::find_decomposition(schema.name()) != nullptr) return Computes;
  return facts.writes == 0 && schema.returns().front().alias_info() != nullptr ? MakesViews : Other;
}

OpFacts work_out(const c10::FunctionSchema& schema) {
  const std::string_view name = decompose::table_name(schema.name());
  OpFacts facts{.scalars = scalars_of(name, schema.overload_name()),
                .is_transpose = schema.name() == "aten::t",
                .is_dropout = schema.name() == "aten::dropout",
                .makes_seed = schema.name() == "aten::ones_like",
                .argument_count = schema.arguments().size(),
                .return_count = schema.returns().size()};
  const Role role = record::role_of(schema);
  // A custom op's schema may leave out a write.
  const bool may_write_any = role == Role::AssignsData || (name.empty() && role != Role::Ignored);
  for (std::size_t i = 0; i < facts.argument_count; ++i) {
    const c10::Argument& formal = schema.arguments()[i];
    if (may_write_any || record::is_written(formal)) facts.writes |= bit_of(i);
    if (record::takes_scalar(formal)) facts.scalar_arguments |= bit_of(i);
    if (element_kind_of(formal) == c10::TypeKind::SymIntType) facts.size_arguments |= bit_of(i);
  }
  facts.kind = kind_of(schema, facts);
  return facts;
}

}  // namespace

OpFacts facts_of(const c10::OperatorHandle& op) {
  thread_local ska::flat_hash_map<const c10::FunctionSchema*, OpFacts> known;
  const c10::FunctionSchema* schema = &op.schema();
  if (const auto found = known.find(schema); found != known.end()) return found->second;
  OpFacts facts = work_out(*schema);
  facts.sizes_may_vary = op.hasTag(at::Tag::dynamic_output_shape);
  // A library may take its op away, and another may get the address.
  if (schema->name().starts_with("aten::")) known.emplace(schema, facts);
  return facts;
}

bool may_reject_values(const ir::TraceNode& call, ir::DType result) {
  const std::string_view name = decompose::table_name(call.op);
  if (is_one_of(name, {"embedding",
                       "gather",
                       "index",
                       "index_put",
                       "index_select",
                       "take",
                       "take_along_dim",
                       "one_hot",
                       "repeat_interleave",
                       "embedding_bag",
                       "index_add",
                       "index_copy",
                       "index_fill",
                       "scatter",
                       "scatter_add",
                       "scatter_reduce",
                       "_index_put_impl",
                       "embedding_dense_backward",
                       "binary_cross_entropy",
                       "cross_entropy_loss"}) ||
      name.starts_with("nll_loss")) {
    return true;
  }
  // A packed sequence's batch sizes may not describe its rows.
  if (is_one_of(name, {"lstm", "gru", "rnn_tanh", "rnn_relu"})) return call.op.ends_with(".data");
  // These reject a tensor's value that the result's dtype cannot hold.
  if (is_one_of(name, {"fill", "masked_fill"})) return call.op.ends_with(".Tensor");
  return !ir::is_float(result) && is_one_of(name, {"div", "divide", "floor_divide", "remainder", "fmod"}) &&
         std::holds_alternative<ir::ValueRef>(call.arguments[1].value.value);
}

}  // namespace kiln::follow
