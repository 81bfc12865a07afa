#include "runtime/record/op_traits.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <string_view>

namespace kiln::record {
namespace {

using Role = OpTraits::Role;

constexpr std::string_view kAten = "aten::";

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

/// One call of an ATen op, named without its namespace.
struct AtenInvocation {
  std::string_view name;
  const c10::OperatorHandle& op;
  c10::ArrayRef<c10::IValue> arguments;

  [[nodiscard]] c10::IValue argument(std::string_view argument_name) const {
    const auto index = op.schema().argumentIndexWithName(argument_name);
    return index ? arguments[*index] : c10::IValue();
  }
  [[nodiscard]] bool has_flag(std::string_view flag, bool value) const {
    const c10::IValue given = argument(flag);
    return given.isBool() && given.toBool() == value;
  }
  [[nodiscard]] bool is_zero(std::string_view rate) const {
    const c10::IValue given = argument(rate);
    return given.isDouble() && given.toDouble() == 0;
  }
  [[nodiscard]] bool mentions(std::string_view word) const { return name.find(word) != std::string_view::npos; }
};

/// The role that the name alone gives.
Role role_named(std::string_view name) {
  if (is_among(name, {"size",
                      "sym_size",
                      "stride",
                      "sym_stride",
                      "numel",
                      "sym_numel",
                      "dim",
                      "is_same_size",
                      "is_contiguous",
                      "sym_is_contiguous",
                      "is_floating_point",
                      "is_complex",
                      "is_signed",
                      "is_conj",
                      "is_neg",
                      "is_pinned",
                      "result_type",
                      "can_cast",
                      "promote_types",
                      "cudnn_is_acceptable",
                      "_nnpack_available",
                      "_use_cudnn_rnn_flatten_weight"})) {
    return Role::Ignored;
  }
  if (is_among(name, {"set_",
                      "set",
                      "is_set_to",
                      "storage_offset",
                      "sym_storage_offset",
                      "as_strided_copy",
                      "as_strided_scatter",
                      "_reshape_alias_copy",
                      "resize",
                      "resize_as",
                      "_lazy_clone",
                      "_make_dual",
                      "_unpack_dual",
                      "_fw_primal",
                      "_backward",
                      "requires_grad_",
                      "retain_grad",
                      "_version",
                      "_print",
                      "from_file"})) {
    return Role::Unsupported;
  }
  if (is_among(name, {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})) {
    return Role::Unfilled;
  }
  if (name.ends_with("_like") || name.starts_with("new_") || name == "type_as") return Role::ShapeOnly;
  if (is_among(name, {"set_data", "_has_compatible_shallow_copy_type"})) return Role::AssignsData;
  if (name == "lift_fresh") return Role::Literal;
  if (name == "resolve_conj") return Role::ResolveConj;
  return name == "resolve_neg" ? Role::ResolveNeg : Role::Ordinary;
}

Role role_in(const AtenInvocation& call) {
  const std::string_view name = call.name;
  if (is_among(name, {"narrow", "tensor_split"}) && (call.arguments[1].isTensor() || call.arguments[2].isTensor())) {
    return Role::SteeredView;
  }
  if (name.starts_with("as_strided") && !call.argument("storage_offset").isNone()) return Role::AbsoluteView;
  return role_named(name);
}

bool draws(const AtenInvocation& call) {
  return call.op.hasTag(at::Tag::nondeterministic_seeded) && !call.has_flag("train", false) &&
         !call.has_flag("training", false) && !call.is_zero("dropout_p") && !call.is_zero("dropout") &&
         !(call.mentions("dropout") && call.is_zero("p"));
}

bool updates_statistics(const AtenInvocation& call) {
  return !call.mentions("functional") &&
         (call.has_flag("training", true) || call.has_flag("use_input_stats", true) || call.mentions("update_stats"));
}

bool sizes_depend_on_values(const AtenInvocation& call) {
  if (call.name == "index") {
    return std::ranges::any_of(call.arguments[1].toListRef(), [](const c10::IValue& index) {
      return index.isTensor() && index.toTensor().defined() &&
             (index.toTensor().scalar_type() == c10::kBool || index.toTensor().scalar_type() == c10::kByte);
    });
  }
  if (call.name == "one_hot") return call.arguments[1].toInt() < 0;
  if (call.name == "where") return call.arguments.size() == 1;
  if (call.name == "repeat_interleave") return call.argument("repeats").isTensor();
  // Composite ops lack the tag of those that they are made of.
  return call.op.hasTag(at::Tag::dynamic_output_shape) || call.mentions("unique") || call.mentions("nonzero") ||
         is_among(call.name, {"bincount", "_pack_padded_sequence", "_pad_packed_sequence"});
}

}  // namespace

Role role_of(const c10::FunctionSchema& schema) {
  const std::string_view name = schema.name();
  if (name.starts_with(kAten)) return role_named(name.substr(kAten.size()));
  return name.starts_with("profiler::") ? Role::Ignored : Role::Ordinary;
}

bool is_written(const c10::Argument& formal) {
  const c10::AliasInfo* alias = formal.alias_info();
  return alias != nullptr &&
         (alias->isWrite() || std::ranges::any_of(alias->containedTypes(), &c10::AliasInfo::isWrite));
}

OpTraits traits_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string_view full_name = schema.name();
  const AtenInvocation call{full_name.substr(std::min(kAten.size(), full_name.size())), op, arguments};

  OpTraits traits;
  traits.custom = !full_name.starts_with(kAten);
  traits.changes_metadata = op.hasTag(at::Tag::inplace_view);
  if (traits.custom) {
    traits.role = role_of(schema);
    traits.random = op.hasTag(at::Tag::nondeterministic_seeded);
    traits.sizes_depend_on_values = !full_name.starts_with("kiln::");
  } else {
    traits.role = role_in(call);
    traits.random = draws(call);
    traits.sizes_depend_on_values = sizes_depend_on_values(call);
  }

  for (std::size_t i = 0; i < arguments.size() && !traits.changes_metadata; ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    if (is_written(argument)) {
      traits.writes.push_back({i, true});
    } else if (!traits.custom && argument.name().starts_with("running_") && updates_statistics(call)) {
      traits.writes.push_back({i, false});
    }
  }
  return traits;
}

bool is_steered_by_values(const c10::FunctionSchema& schema) {
  constexpr std::array<std::string_view, 5> kRead{"batch_sizes", "lengths", "input_lengths",
                                                  "tensor_indices_or_sections", "shape"};
  return std::ranges::any_of(schema.arguments(), [&](const c10::Argument& argument) {
    return argument.type()->kind() == c10::TypeKind::TensorType && std::ranges::count(kRead, argument.name()) != 0;
  });
}

}  // namespace kiln::record
