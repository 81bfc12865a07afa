#include "python/binding/varying_floats.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "python/binding/tree_names.h"

namespace kiln::python {
namespace {

std::uint64_t bits_of(const ir::Tree& argument) {
  return std::bit_cast<std::uint64_t>(std::get<double>(argument.constant.value));
}

std::map<std::string, std::uint64_t> constant_floats_of(const ir::Tree& call) {
  std::map<std::string, std::uint64_t> floats;
  for (std::size_t child = 0; child < call.children.size(); ++child) {
    if (is_constant_float(call.children[child])) floats[argument_name(call, child)] = bits_of(call.children[child]);
  }
  return floats;
}

}  // namespace

std::string argument_name(const ir::Tree& call, std::size_t child) {
  const auto* name = child < call.keys.size() ? std::get_if<std::string>(&call.keys[child].value) : nullptr;
  return name != nullptr ? *name : std::to_string(child);
}

bool is_constant_float(const ir::Tree& argument) {
  return argument.kind == ir::Tree::Kind::Constant && argument.type.empty() &&
         std::holds_alternative<double>(argument.constant.value);
}

ArgumentNames VaryingFloats::in(const ir::Tree& call) {
  if (!declared_.empty() && declared_.contains(constant_floats_of(call))) return {};
  ArgumentNames names;
  for (std::size_t child = 0; child < call.children.size(); ++child) {
    if (!is_constant_float(call.children[child])) continue;
    const auto known = histories_.find(argument_name(call, child));
    if (known == histories_.end()) continue;
    History& history = known->second;
    if (history.use == Use::Steady && history.first_bits != bits_of(call.children[child])) history.use = Use::Varying;
    if (history.use == Use::Varying) names.insert(known->first);
  }
  return names;
}

void VaryingFloats::note_compiled(const ir::Tree& call) {
  for (std::size_t child = 0; child < call.children.size(); ++child) {
    if (is_constant_float(call.children[child])) {
      histories_.try_emplace(argument_name(call, child), History{bits_of(call.children[child])});
    }
  }
}

void VaryingFloats::keep_constant(const ArgumentNames& names) {
  for (const std::string& name : names) histories_[name].use = Use::Constant;
}

void VaryingFloats::note_declared(const std::vector<std::shared_ptr<const ir::GuardedTrace>>& traces) {
  for (const auto& guarded : traces) {
    if (!guarded->trace.symbols.empty()) declared_.insert(constant_floats_of(guarded->signature.arguments));
  }
}

std::vector<ArgumentNames> varying_floats_of(const std::vector<std::shared_ptr<const ir::GuardedTrace>>& traces) {
  std::set<ArgumentNames> distinct{ArgumentNames()};
  for (const auto& guarded : traces) {
    const ir::Tree& call = guarded->signature.arguments;
    ArgumentNames names;
    for (std::size_t child = 0; child < call.children.size(); ++child) {
      if (call.children[child].type == kFloatType) names.insert(argument_name(call, child));
    }
    distinct.insert(std::move(names));
  }
  std::vector<ArgumentNames> sets(distinct.begin(), distinct.end());
  std::ranges::stable_sort(sets, std::greater(), &ArgumentNames::size);
  return sets;
}

}  // namespace kiln::python
