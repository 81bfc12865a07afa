#include "runtime/api/module_tree.h"

#include <kiln/error.h>

#include <algorithm>
#include <map>
#include <string>

#include "runtime/api/module_access.h"

namespace kiln::runtime {
namespace {

using serialize::TableEntry;
using torch::nn::Module;

Module& descend(Module& parent, const std::string& name) {
  auto& children = ModuleAccess::children(parent);
  if (const auto* child = children.find(name)) return **child;
  return *children.insert(name, std::make_shared<Module>("Module"));
}

}  // namespace

ModuleTree::ModuleTree(const std::shared_ptr<Module>& root) {
  if (root) add(root, "");
}

void ModuleTree::add(const std::shared_ptr<Module>& module, const std::string& prefix) {
  modules_.push_back(module);
  training_.push_back(module->is_training());
  const auto add_rows = [&](const auto& tensors, TableEntry::Kind kind) {
    for (const auto& item : tensors) {
      if (item.value().defined()) table_.push_back({kind, prefix + item.key(), item.value()});
    }
  };
  add_rows(ModuleAccess::parameters(*module), TableEntry::Kind::Parameter);
  add_rows(ModuleAccess::buffers(*module), TableEntry::Kind::Buffer);
  for (const auto& child : ModuleAccess::children(*module)) add(child.value(), prefix + child.key() + ".");
}

bool ModuleTree::is_current() const {
  Cursor cursor;
  return modules_.empty() ||
         (matches(*modules_.front(), cursor) && cursor.module == modules_.size() && cursor.row == table_.size());
}

bool ModuleTree::matches(const Module& module, Cursor& cursor) const {
  if (cursor.module == modules_.size() || modules_[cursor.module].get() != &module ||
      training_[cursor.module] != module.is_training()) {
    return false;
  }
  ++cursor.module;
  const auto is_next_row = [&](const auto& item) {
    if (!item.value().defined()) return true;
    const std::size_t row = cursor.row++;
    return row < table_.size() && table_[row].tensor.is_same(item.value());
  };
  return std::ranges::all_of(ModuleAccess::parameters(module), is_next_row) &&
         std::ranges::all_of(ModuleAccess::buffers(module), is_next_row) &&
         std::ranges::all_of(ModuleAccess::children(module),
                             [&](const auto& child) { return matches(*child.value(), cursor); });
}

void ModuleTree::set_training(const std::vector<bool>& training) const {
  if (modules_.empty() || training.empty()) return;
  modules_.front()->train(training.front());
  if (training.size() != modules_.size()) return;
  for (std::size_t i = 0; i < modules_.size(); ++i) {
    // `train` reaches a module that keeps its mode elsewhere; the children that it sets too come later.
    if (modules_[i]->is_training() != training[i]) modules_[i]->train(training[i]);
  }
}

std::shared_ptr<Module> skeleton_of(const std::vector<TableEntry>& table) {
  auto root = std::make_shared<Module>("Module");
  for (const TableEntry& row : table) {
    if (row.kind == TableEntry::Kind::Constant) continue;
    Module* owner = root.get();
    std::size_t start = 0;
    for (std::size_t dot = row.name.find('.'); dot != std::string::npos; dot = row.name.find('.', start)) {
      owner = &descend(*owner, row.name.substr(start, dot - start));
      start = dot + 1;
    }
    auto& tensors =
        row.kind == TableEntry::Kind::Parameter ? ModuleAccess::parameters(*owner) : ModuleAccess::buffers(*owner);
    tensors.insert(row.name.substr(start), at::Tensor(row.tensor));
  }
  return root;
}

void mirror_members(const Module* from, Module& to) {
  const Module empty;
  const Module& source = from != nullptr ? *from : empty;
  ModuleAccess::parameters(to) = ModuleAccess::parameters(source);
  ModuleAccess::buffers(to) = ModuleAccess::buffers(source);
  ModuleAccess::children(to) = ModuleAccess::children(source);
}

void move_weights_into(const std::vector<TableEntry>& table, serialize::State& state) {
  std::map<std::string, const TableEntry*> own;
  for (const TableEntry& row : table) own.emplace(row.name, &row);

  std::string faults;
  std::vector<std::pair<const TableEntry*, TableEntry*>> pairs;
  for (TableEntry& saved : state.tensors) {
    if (saved.kind == TableEntry::Kind::Constant) continue;
    const auto match = own.extract(saved.name);
    if (match.empty()) {
      if (saved.kind != TableEntry::Kind::NonPersistentBuffer) faults += "\n  only in the file: " + saved.name;
    } else if (match.mapped()->tensor.sizes() != saved.tensor.sizes()) {
      faults += c10::str("\n  ", saved.name, " has sizes ", saved.tensor.sizes(), " in the file and ",
                         match.mapped()->tensor.sizes(), " in the module");
    } else if (match.mapped()->tensor.requires_grad() && !saved.tensor.is_floating_point() &&
               !saved.tensor.is_complex()) {
      faults += "\n  " + saved.name + " is a parameter, but the file holds integers for it";
    } else {
      pairs.emplace_back(match.mapped(), &saved);
    }
  }
  for (const auto& [name, row] : own) faults += "\n  only in the module: " + name;
  if (!faults.empty()) {
    throw Error("The saved " + state.name + " does not fit the module that it is loaded into:" + faults +
                "\nConstruct the module as it was when it was saved, or load the file without one.");
  }

  for (const auto& [mine, saved] : pairs) {
    mine->tensor.set_data(saved->tensor.variable_data());
    saved->tensor = mine->tensor;
  }
}

}  // namespace kiln::runtime
