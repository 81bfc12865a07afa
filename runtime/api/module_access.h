#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/module.h>

namespace kiln::runtime {
struct ModuleAccessTag;
}

/// `Module` gives out its buffers and children only as copies, too slow to take on every call. It
/// befriends every `Cloneable`, so this one serves as the door.
template <>
class torch::nn::Cloneable<kiln::runtime::ModuleAccessTag> {
 public:
  static auto& parameters(auto& module) { return module.Module::parameters_; }
  static auto& buffers(auto& module) { return module.Module::buffers_; }
  static auto& children(auto& module) { return module.Module::children_; }
};

namespace kiln::runtime {
using ModuleAccess = torch::nn::Cloneable<ModuleAccessTag>;
}
