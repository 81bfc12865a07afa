#include "compiler/decompose/op_call.h"

#include <array>
#include <cmath>

#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace {

using ir::Argument;
using ir::DType;
using ir::Value;

template <typename T>
const T& held(const auto& variant) {
  const auto* value = std::get_if<T>(&variant);
  support_only(value != nullptr);
  return *value;
}

double as_real(const ir::Number& number) {
  return std::visit([](auto value) { return static_cast<double>(value); }, number);
}

int category(DType dtype) { return is_float(widened(dtype)) ? 2 : dtype == DType::Bool ? 0 : 1; }

DType promote(DType a, DType b) {
  if (category(a) != category(b)) return category(a) > category(b) ? a : b;
  if (a != b && is_half(a) && is_half(b)) return DType::Float32;
  if (a != b && size_of(a) == 1 && size_of(b) == 1) return DType::Int16;
  return size_of(a) > size_of(b) ? a : b;
}

/// Eager wraps, saturates or rejects a number that its dtype cannot hold, depending on the op.
bool can_hold(DType dtype, const ir::Number& number) {
  if (category(dtype) != 1 || (dtype == DType::Int64 && std::holds_alternative<std::int64_t>(number))) return true;
  const double limit = std::ldexp(1.0, static_cast<int>(8 * size_of(dtype)) - (dtype == DType::UInt8 ? 0 : 1));
  return as_real(number) < limit && as_real(number) >= (dtype == DType::UInt8 ? 0 : -limit);
}

}  // namespace

ir::Number OpCall::number_in(const Argument& argument) const {
  if (const auto* flag = std::get_if<bool>(&argument.value)) return std::int64_t{*flag};
  if (const auto* real = std::get_if<double>(&argument.value)) return *real;
  const auto sizes = sizes_in(argument, storages_.geometry().symbols);
  if (!sizes || std::holds_alternative<Argument::List>(argument.value)) throw Unsupported();
  return sizes->front().fixed();
}

const Argument& OpCall::argument(std::string_view name) const {
  const Argument* found = given_argument(recording_.trace.nodes[node_], name);
  if (found == nullptr) throw Unsupported();
  return *found;
}

bool OpCall::has(std::string_view name) const { return given_argument(recording_.trace.nodes[node_], name) != nullptr; }

bool OpCall::is_tensor(std::string_view name) const {
  return has(name) && std::holds_alternative<ir::ValueRef>(argument(name).value) && !is_parameter(name);
}

bool OpCall::is_parameter(std::string_view name) const {
  const auto* ref = has(name) ? std::get_if<ir::ValueRef>(&argument(name).value) : nullptr;
  return ref != nullptr && recording_.values[ref->id].is_number;
}

bool OpCall::is_text(std::string_view name) const {
  return has(name) && std::holds_alternative<std::string>(argument(name).value);
}

Value OpCall::read(const Argument& argument) const {
  const ir::ValueId id = held<ir::ValueRef>(argument.value).id;
  support_only(storages_.is_plain(id));
  return convert(storages_.read(id), widened(recording_.values[id].dtype));
}

/// Whether the op computes halves from halves of the same kind. Any other that gives one is there to round, or makes a
/// constant, and any other that takes one may compare it with what was stored.
bool OpCall::stays_in_one_half() const {
  const ir::TraceNode& node = recording_.trace.nodes[node_];
  if (node.results.empty() || !std::holds_alternative<ir::ValueRef>(node.results[0].value)) return false;
  const DType half = stored_dtype();
  bool gives_others = false;
  bool takes_one = node.op == kDecodeWeight;
  for (const Argument& one : node.results) {
    for_each_value(one, [&](ir::ValueId id) {
      gives_others |= recording_.values[id].dtype != half && storages_.mentions(recording_.values[id].storage) > 0;
    });
  }
  for (const ir::NamedArgument& one : node.arguments)
    for_each_value(one.value, [&](ir::ValueId id) { takes_one |= recording_.values[id].dtype == half; });
  const std::string_view name = table_name(node.op);
  const bool assigns = name == "to" || name == "type_as" || name == "copy" || name == "fill" ||
                       name.ends_with("_like") || name.starts_with("new_");
  return takes_one && !gives_others && !assigns;
}

Value OpCall::convert(Value x, DType dtype) const {
  const DType half = is_half(dtype) ? dtype : x.dtype();
  return is_half(half) && stays_in_one_half() && half == stored_dtype() ? loose_cast(x, dtype) : cast(x, dtype);
}

Value OpCall::tensor(std::string_view name) const { return read(argument(name)); }

std::optional<Value> OpCall::optional_tensor(std::string_view name) const {
  return has(name) ? std::optional(tensor(name)) : std::nullopt;
}

std::vector<Value> OpCall::tensors(std::string_view name) const {
  std::vector<Value> values;
  for (const Argument& item : held<Argument::List>(argument(name).value)) {
    if (count_of(storages_.geometry().values[held<ir::ValueRef>(item.value).id].sizes) != 0)
      values.push_back(read(item));
  }
  return values;
}

std::vector<std::optional<Value>> OpCall::optional_tensors(std::string_view name) const {
  std::vector<std::optional<Value>> values;
  for (const Argument& item : held<Argument::List>(argument(name).value)) {
    values.push_back(std::holds_alternative<std::monostate>(item.value) ? std::nullopt : std::optional(read(item)));
  }
  return values;
}

Value OpCall::operand(std::string_view name, DType dtype) const {
  support_only(has_kernels(dtype));
  if (is_tensor(name) || is_parameter(name)) return cast(tensor(name), dtype);
  if (std::holds_alternative<ir::Expression>(argument(name).value) && (is_float(dtype) || dtype == DType::Int64))
    return value_of(graph_, size(name), dtype);
  support_only(can_hold(dtype, number(name)));
  return constant(graph_, number(name), dtype);
}

DType OpCall::common_dtype(std::initializer_list<std::string_view> names) const {
  // Tensors with dimensions decide; then those without, and then numbers, but only by being of a higher category.
  std::array<std::optional<DType>, 3> by_priority;
  for (const std::string_view name : names) {
    if (!has(name)) continue;
    const Argument& given = argument(name);
    DType dtype = std::holds_alternative<bool>(given.value) ? DType::Bool : DType::Int64;
    std::size_t priority = 2;
    if (is_parameter(name)) {
      if (is_float(tensor(name).dtype())) dtype = default_dtype_;
    } else if (const auto* ref = std::get_if<ir::ValueRef>(&given.value)) {
      dtype = recording_.values[ref->id].dtype;
      priority = recording_.values[ref->id].layout.sizes.empty() ? 1 : 0;
    } else if (!std::holds_alternative<ir::Expression>(given.value) &&
               std::holds_alternative<double>(number_in(given))) {
      dtype = default_dtype_;
    }
    support_only(has_kernels(widened(dtype)));
    by_priority.at(priority) = promote(by_priority.at(priority).value_or(dtype), dtype);
  }
  DType result = DType::Bool;
  for (const auto& dtype : by_priority) {
    if (dtype && category(*dtype) > category(result)) result = *dtype;
  }
  return result;
}

ir::Number OpCall::number(std::string_view name) const { return number_in(argument(name)); }

double OpCall::real(std::string_view name) const { return as_real(number(name)); }

std::int64_t OpCall::integer(std::string_view name) const { return held<std::int64_t>(number(name)); }

std::string_view OpCall::text(std::string_view name) const { return held<std::string>(argument(name).value); }

ir::Sizes OpCall::sizes(std::string_view name) const {
  const auto sizes = sizes_in(argument(name), storages_.geometry().symbols);
  if (!sizes) throw Unsupported();
  return *sizes;
}

ir::Dims OpCall::integers(std::string_view name) const {
  ir::Dims values;
  for (const ir::Size size : sizes(name)) values.push_back(size.fixed());
  return values;
}

ir::Sizes OpCall::sizes(std::string_view name, std::int64_t count) const {
  ir::Sizes values = sizes(name);
  if (values.size() == 1) values.resize(count, values.front());
  support_only(std::ssize(values) == count);
  return values;
}

std::vector<double> OpCall::reals(std::string_view name) const {
  std::vector<double> values;
  for (const Argument& item : held<Argument::List>(argument(name).value)) values.push_back(as_real(number_in(item)));
  return values;
}

/// A backward op may leave out its first results.
ir::ValueId OpCall::result() const {
  for (const Argument& one : recording_.trace.nodes[node_].results) {
    if (!std::holds_alternative<std::monostate>(one.value)) return held<ir::ValueRef>(one.value).id;
  }
  throw Unsupported();
}

std::vector<Value> OpCall::as_given(std::initializer_list<std::function<Value()>> results) const {
  std::vector<Value> values;
  auto given = recording_.trace.nodes[node_].results.begin();
  for (const auto& make_result : results) {
    if (std::holds_alternative<ir::ValueRef>((given++)->value)) values.push_back(make_result());
  }
  return values;
}

const ir::Sizes& OpCall::shape_of(std::string_view name) const {
  return storages_.geometry().values[held<ir::ValueRef>(argument(name).value).id].sizes;
}

void OpCall::update_statistic(std::string_view name, Value value) {
  const ir::ValueId id = held<ir::ValueRef>(argument(name).value).id;
  statistics_.emplace_back(id, cast(reshape(value, shape_of(name)), recording_.values[id].dtype));
}

std::int64_t OpCall::recorded_integer() const {
  return held<std::int64_t>(number_in(recording_.trace.nodes[node_].results.at(0)));
}

bool OpCall::is_weight(std::string_view name) const {
  return storages_.is_weight(recording_.values[held<ir::ValueRef>(argument(name).value).id].storage);
}

std::optional<OpCall> OpCall::only_user(std::string_view op, std::string_view argument) const {
  const std::int32_t next = node_ + 1;
  if (next == std::ssize(recording_.nodes) || recording_.trace.nodes[next].op != op ||
      !recording_.nodes[next].writes.empty() || storages_.mentions(recording_.values[result()].storage) != 1) {
    return std::nullopt;
  }
  const OpCall user(graph_, storages_, recording_, next, default_dtype_);
  return user.has(argument) && user.argument(argument) == Argument{ir::ValueRef{result()}} ? std::optional(user)
                                                                                           : std::nullopt;
}

std::optional<std::pair<Value, ir::Placement>> OpCall::written_storage() const {
  if (recording_.nodes[node_].writes.empty()) return std::nullopt;
  const ir::ObservedValue& target = recording_.values[result()];
  const ir::Placement& layout = storages_.geometry().values[result()];
  // Eager would read some of what it has just written.
  const auto require_apart = [&](ir::ValueId id) {
    support_only(recording_.values[id].storage != target.storage || storages_.geometry().values[id] != layout);
  };
  for (const ir::NamedArgument& other : recording_.trace.nodes[node_].arguments) {
    if (other.name != "self") for_each_value(other.value, require_apart);
  }
  return std::pair(storages_.contents_as(target.storage, target.dtype), layout);
}

void OpCall::add_guard(Value condition, bool fault) {
  const Value everywhere = storable(reduce(ir::ScalarOp::And, reshape(condition, {condition.count()}), {0}));
  guards_.push_back({ir::Guard{node_, fault}, DType::Bool, {}, {everywhere.id()}});
}

}  // namespace kiln::decompose
