#include "runtime/plan/aten_call.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <kiln/error.h>

#include <algorithm>

#include "compiler/ir/identical.h"
#include "runtime/plan/decode_weight.h"
#include "runtime/record/arguments.h"
#include "runtime/record/op_traits.h"
#include "runtime/record/undo_log.h"

namespace kiln::runtime {

c10::OperatorHandle find_op(const std::string& op) {
  if (op.starts_with("kiln::")) register_decode_weight();
  const std::size_t dot = op.find('.');
  const auto handle =
      c10::Dispatcher::singleton().findSchema({op.substr(0, dot), dot == std::string::npos ? "" : op.substr(dot + 1)});
  if (!handle) {
    throw FormatError("The trace calls " + op +
                      ", which this process does not have. Load the library that defines it, or use the version of "
                      "PyTorch that the model was saved with.");
  }
  return *handle;
}

namespace {

[[noreturn]] void throw_misfit(const ir::TraceNode& node, const c10::FunctionSchema& schema, const std::string& what) {
  throw FormatError("The trace's call of " + node.op + " " + what + ". This PyTorch declares it as " +
                    c10::toString(schema) + ".");
}

bool holds_tensors(const ir::Argument& argument) {
  bool any = false;
  ir::for_each_value(argument, [&](ir::ValueId) { any = true; });
  return any;
}

bool match_result(c10::IValue result, const c10::Type& type, const ir::Argument& recorded,
                  c10::function_ref<void(ir::ValueId, at::Tensor)> define) {
  if (result.isTensor() && result.toTensor().defined()) {
    const auto* ref = std::get_if<ir::ValueRef>(&recorded.value);
    if (ref != nullptr) define(ref->id, std::move(result).toTensor());
    return ref != nullptr;
  }
  if (!result.isList()) {
    return ir::identical(record::to_argument(result, type, [](const at::Tensor&) { return 0; }), recorded);
  }
  const auto items = result.toListRef();
  const auto* expected = std::get_if<ir::Argument::List>(&recorded.value);
  const c10::Type& list_type = type.kind() == c10::TypeKind::OptionalType ? *type.containedType(0) : type;
  return expected != nullptr &&
         std::ranges::equal(items, *expected, [&](const c10::IValue& item, const ir::Argument& recorded_item) {
           return match_result(item, *list_type.containedType(0), recorded_item, define);
         });
}

}  // namespace

struct AtenCall::Resolved {
  struct TensorArgument {
    std::size_t position = 0;
    ir::Argument argument;
    /// The op takes a scalar, which a tensor stands for.
    bool is_scalar = false;
  };
  c10::OperatorHandle op;
  /// The whole stack, with None where tensors go.
  std::vector<c10::IValue> constants;
  std::vector<TensorArgument> tensors;
  std::vector<ir::Argument> results;
};

AtenCall::AtenCall(const ir::TraceNode& node, bool has_parameters) {
  Resolved resolved{find_op(node.op), {}, {}, node.results};
  const c10::FunctionSchema& schema = resolved.op.schema();
  if (node.results.size() != schema.returns().size()) throw_misfit(node, schema, "has another number of results");
  for (const ir::NamedArgument& given : node.arguments) {
    if (!schema.argumentIndexWithName(given.name)) throw_misfit(node, schema, "has an unknown argument " + given.name);
  }

  for (const c10::Argument& formal : schema.arguments()) {
    const auto given = std::ranges::find(node.arguments, formal.name(), &ir::NamedArgument::name);
    if (given == node.arguments.end()) {
      const std::optional<c10::IValue>& fallback = formal.default_value();
      if (!fallback) throw_misfit(node, schema, "lacks the argument " + formal.name());
      resolved.constants.push_back(*fallback);
      continue;
    }
    const bool is_scalar = has_parameters && holds_tensors(given->value) && record::takes_scalar(formal);
    auto boxed = is_scalar
                     ? std::optional(c10::IValue())
                     : record::to_boxed(given->value, *formal.real_type(), [](ir::ValueId) { return at::Tensor(); });
    if (!boxed) throw_misfit(node, schema, "has a value of the wrong type for " + formal.name());
    if (holds_tensors(given->value)) {
      resolved.tensors.push_back({resolved.constants.size(), given->value, is_scalar});
      resolved.constants.emplace_back();
    } else {
      resolved.constants.push_back(std::move(*boxed));
    }
  }
  resolved_ = std::make_shared<const Resolved>(std::move(resolved));
}

bool AtenCall::operator()(c10::function_ref<at::Tensor(ir::ValueId)> read,
                          c10::function_ref<void(ir::ValueId, at::Tensor)> define, record::UndoLog* undo) const {
  const c10::FunctionSchema& schema = resolved_->op.schema();
  std::vector<c10::IValue> stack = resolved_->constants;
  for (const auto& [position, argument, is_scalar] : resolved_->tensors) {
    if (const auto* ref = std::get_if<ir::ValueRef>(&argument.value)) {
      stack[position] = is_scalar ? c10::IValue(read(ref->id).item()) : read(ref->id);
    } else if (auto list = record::to_boxed(argument, *schema.arguments()[position].real_type(), read)) {
      stack[position] = std::move(*list);
    }
  }
  const record::OpTraits traits = undo != nullptr ? record::traits_of(resolved_->op, stack) : record::OpTraits();
  if (undo != nullptr) undo->before_op(traits, stack);
  resolved_->op.callBoxed(stack);
  if (undo != nullptr) undo->after_op(traits, stack);
  for (std::size_t i = 0; i < stack.size(); ++i) {
    if (!match_result(std::move(stack[i]), *schema.returns()[i].real_type(), resolved_->results[i], define))
      return false;
  }
  return true;
}

ir::TraceNode with_defaults(const ir::TraceNode& node) {
  const c10::OperatorHandle op = find_op(node.op);
  const c10::FunctionSchema& schema = op.schema();
  ir::TraceNode whole{node.op, {}, node.results, node.grad_enabled};
  for (const c10::Argument& formal : schema.arguments()) {
    const auto given = std::ranges::find(node.arguments, formal.name(), &ir::NamedArgument::name);
    if (given != node.arguments.end()) {
      whole.arguments.push_back(*given);
    } else if (const std::optional<c10::IValue>& fallback = formal.default_value()) {
      const auto no_tensor = [](const at::Tensor&) { return 0; };
      whole.arguments.push_back({formal.name(), record::to_argument(*fallback, *formal.real_type(), no_tensor)});
    }
  }
  return whole;
}

}  // namespace kiln::runtime
