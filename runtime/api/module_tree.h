#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <vector>

#include "serialize/program/state.h"

namespace kiln::runtime {

/// What a module and those below it were at one moment.
class ModuleTree {
 public:
  /// A callable has no module, and an empty tree.
  explicit ModuleTree(const std::shared_ptr<torch::nn::Module>& root);

  /// Whether they still are the same objects, with the same tensors, in the same modes. It allocates nothing.
  [[nodiscard]] bool is_current() const;
  [[nodiscard]] bool has_modules_of(const ModuleTree& other) const { return modules_ == other.modules_; }

  /// As `ir::Signature::training`.
  [[nodiscard]] const std::vector<bool>& training() const { return training_; }
  [[nodiscard]] const std::vector<serialize::TableEntry>& table() const { return table_; }

  /// Gives each module its mode, or all of them the first where the counts differ.
  void set_training(const std::vector<bool>& training) const;

 private:
  struct Cursor {
    std::size_t module = 0;
    std::size_t row = 0;
  };
  void add(const std::shared_ptr<torch::nn::Module>& module, const std::string& prefix);
  bool matches(const torch::nn::Module& module, Cursor& cursor) const;

  std::vector<std::shared_ptr<torch::nn::Module>> modules_;
  std::vector<bool> training_;
  std::vector<serialize::TableEntry> table_;
};

/// Plain modules that hold the table's parameters and buffers under their dotted names.
std::shared_ptr<torch::nn::Module> skeleton_of(const std::vector<serialize::TableEntry>& table);

/// Gives `to` the same parameters, buffers and children as `from`, which may be null.
void mirror_members(const torch::nn::Module* from, torch::nn::Module& to);

/// Gives the tensors of `table` the values that `state` has under their names, and puts them in their place in `state`.
/// Throws `Error`, having changed nothing, where the names or sizes differ.
void move_weights_into(const std::vector<serialize::TableEntry>& table, serialize::State& state);

}  // namespace kiln::runtime
