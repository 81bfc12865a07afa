#include "runtime/sizes/describe.h"

#include <c10/core/ScalarType.h>
#include <c10/util/StringUtil.h>

#include <algorithm>

#include "compiler/ir/text.h"

namespace kiln::runtime {
namespace {

template <typename Item, typename Describe>
std::string comma_separated(const std::vector<Item>& items, const Describe& describe_item) {
  std::string text;
  for (std::size_t i = 0; i < items.size(); ++i) text += (i == 0 ? "" : ", ") + describe_item(items[i], i);
  return text;
}

std::string describe_shape(const ir::Shape& shape) { return "[" + c10::Join(", ", shape) + "]"; }

std::string describe_dtype(ir::DType dtype) {
  const bool is_known = ir::dtype_numbered(static_cast<int>(dtype)).has_value();
  return std::string(is_known ? ir::name_of(dtype) : c10::toString(static_cast<c10::ScalarType>(dtype)));
}

std::string describe_spec(const ir::InputSpec& input) {
  std::string text = describe_dtype(input.dtype) + describe_shape(input.sizes);
  if (input.strides != ir::row_major_strides(input.sizes)) text += " with strides " + describe_shape(input.strides);
  return text;
}

std::string describe_label(const ir::Tree& parent, std::size_t child) {
  if (child >= parent.keys.size()) return "";
  if (parent.kind == ir::Tree::Kind::Dict) return describe(parent.keys[child]) + ": ";
  const auto* name = std::get_if<std::string>(&parent.keys[child].value);
  if (name == nullptr) return "";
  return *name + (parent.children[child].kind == ir::Tree::Kind::Constant ? "=" : ": ");
}

/// Takes the tree's tensors off the front of `inputs`.
std::string describe_tree(const ir::Tree& tree, std::span<const std::string>& inputs) {
  using Kind = ir::Tree::Kind;
  if (tree.kind == Kind::Constant) return describe(tree.constant);
  if (tree.kind == Kind::Tensor) {
    const std::string& text = inputs.front();
    inputs = inputs.subspan(1);
    return tree.type.empty() ? text : tree.type.substr(tree.type.find(':') + 1) + " as " + text;
  }
  const std::string children = comma_separated(tree.children, [&](const ir::Tree& child, std::size_t i) {
    return describe_label(tree, i) + describe_tree(child, inputs);
  });
  if (tree.kind == Kind::List) return "[" + children + "]";
  if (tree.kind == Kind::Dict) return "{" + children + "}";
  return (tree.kind == Kind::Record ? tree.type.substr(tree.type.find(':') + 1) : "") + "(" + children + ")";
}

std::string describe_modes(const std::vector<bool>& training) {
  if (training.empty()) return "";
  std::string text = training.front() ? " in training mode" : " in eval mode";
  if (const auto others = std::ranges::count(training, !training.front()); others != 0) {
    text += ", but for " + std::to_string(others) + " of its modules";
  }
  return text;
}

std::string describe_call(const ir::Signature& signature, std::span<const std::string> inputs) {
  std::string text = describe_tree(signature.arguments, inputs) + describe_modes(signature.training);
  if (!signature.overlaps.empty()) text += ", with overlapping inputs";
  if (signature.autocast) text += c10::str(", under autocast to ", ir::name_of(*signature.autocast));
  if (signature.default_dtype != ir::DType::Float32) {
    text += c10::str(", with ", ir::name_of(signature.default_dtype), " as the default dtype");
  }
  return text;
}

std::string describe_ranges(const ir::Trace& trace) {
  if (trace.confirmed.empty()) {
    return comma_separated(trace.symbols, [](const ir::Symbol& symbol, std::size_t) { return describe(symbol); });
  }
  const auto describe_extremes = [&](const ir::Symbol& symbol, std::size_t s) {
    const auto [lowest, highest] =
        std::ranges::minmax_element(trace.confirmed, {}, [s](const ir::Shape& values) { return values[s]; });
    return describe(ir::Symbol{symbol.name, (*lowest)[s], (*highest)[s]});
  };
  return c10::str(trace.confirmed.size(), trace.confirmed.size() == 1 ? " confirmed size" : " confirmed sizes",
                  " with ", comma_separated(trace.symbols, describe_extremes));
}

std::string key_name(const ir::Tree& parent, std::size_t child) {
  if (child < parent.keys.size()) {
    if (const auto* name = std::get_if<std::string>(&parent.keys[child].value)) return *name;
    if (const auto* number = std::get_if<std::int64_t>(&parent.keys[child].value)) return std::to_string(*number);
  }
  return std::to_string(child);
}

void collect_leaf_names(const ir::Tree& tree, const std::string& path, std::vector<std::string>& names) {
  if (tree.kind == ir::Tree::Kind::Tensor) names.push_back(path.empty() ? "0" : path);
  for (std::size_t i = 0; i < tree.children.size(); ++i) {
    collect_leaf_names(tree.children[i], (path.empty() ? "" : path + ".") + key_name(tree, i), names);
  }
}

}  // namespace

std::vector<std::string> leaf_names(const ir::Tree& tree) {
  std::vector<std::string> names;
  collect_leaf_names(tree, "", names);
  return names;
}

std::string describe(const ir::Argument& argument, std::span<const ir::Symbol> symbols) {
  if (const auto* expression = std::get_if<ir::Expression>(&argument.value)) return ir::spell(*expression, symbols);
  if (const auto* flag = std::get_if<bool>(&argument.value)) return *flag ? "True" : "False";
  if (const auto* integer = std::get_if<std::int64_t>(&argument.value)) return std::to_string(*integer);
  if (const auto* real = std::get_if<double>(&argument.value)) {
    const std::string text = ir::to_text(*real);
    return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
  }
  if (const auto* complex = std::get_if<std::complex<double>>(&argument.value)) {
    const std::string imaginary = ir::to_text(complex->imag());
    return "(" + ir::to_text(complex->real()) + (imaginary.starts_with('-') ? "" : "+") + imaginary + "j)";
  }
  if (const auto* text = std::get_if<std::string>(&argument.value)) return "'" + *text + "'";
  if (const auto* list = std::get_if<ir::Argument::List>(&argument.value)) {
    return "[" +
           comma_separated(*list, [&](const ir::Argument& item, std::size_t) { return describe(item, symbols); }) + "]";
  }
  if (const auto* ref = std::get_if<ir::ValueRef>(&argument.value)) return "%" + std::to_string(ref->id);
  return "None";
}

std::string describe(const ir::Symbol& symbol) {
  if (symbol.highest == ir::Symbol::kNoLimit) return c10::str(symbol.name, " from ", symbol.lowest, " up");
  return c10::str(symbol.name, " from ", symbol.lowest, " to ", symbol.highest);
}

std::string describe_input(const ir::GuardedTrace& guarded, std::size_t input) {
  const ir::Trace& trace = guarded.trace;
  const ir::InputSpec& spec = guarded.signature.inputs[input];
  if (trace.symbols.empty()) return describe_dtype(spec.dtype) + describe_shape(spec.sizes);
  const auto spell = [&](const ir::Expression& size, std::size_t) { return ir::spell(size, trace.symbols); };
  return describe_dtype(spec.dtype) + "[" + comma_separated(trace.sizes[trace.inputs[input]], spell) + "]";
}

std::string describe(const ir::Signature& signature) {
  std::vector<std::string> inputs(signature.inputs.size());
  std::ranges::transform(signature.inputs, inputs.begin(), describe_spec);
  return describe_call(signature, inputs);
}

std::string describe(const ir::GuardedTrace& guarded) {
  const ir::Trace& trace = guarded.trace;
  if (trace.symbols.empty()) return guarded.method + describe(guarded.signature);
  std::vector<std::string> inputs(trace.inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) inputs[i] = describe_input(guarded, i);
  std::string text = guarded.method + describe_call(guarded.signature, inputs) + ", for " + describe_ranges(trace);
  for (const ir::Expression& condition : trace.conditions) text += ", where " + ir::spell(condition, trace.symbols);
  return text;
}

}  // namespace kiln::runtime
