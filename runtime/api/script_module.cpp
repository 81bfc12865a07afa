#include <kiln/original.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include <algorithm>

#include "runtime/api/module_access.h"

namespace kiln::detail {
namespace {

/// Shows a TorchScript module's tensors, children and mode as those of a C++ module.
class ScriptModule final : public torch::nn::Module {
 public:
  explicit ScriptModule(const torch::jit::Module& script)
      : Module(script.type()->name() ? script.type()->name()->name() : "ScriptModule"), script_(script) {
    // Registering would change whether they require gradients.
    for (const auto& [name, tensor] : script.named_parameters(/*recurse=*/false)) {
      runtime::ModuleAccess::parameters(*this).insert(name, at::Tensor(tensor));
    }
    for (const auto& [name, tensor] : script.named_buffers(/*recurse=*/false)) {
      runtime::ModuleAccess::buffers(*this).insert(name, at::Tensor(tensor));
    }
    for (const auto& [name, child] : script.named_children())
      register_module(name, std::make_shared<ScriptModule>(child));
    // Freezing removes the flag. It is asked on every call, so it is not looked up by name.
    training_slot_ = script.type()->findAttributeSlot("training");
  }

  void train(bool on) override {
    if (training_slot_) script_._ivalue()->setSlot(*training_slot_, on);
    Module::train(on);
  }
  [[nodiscard]] bool is_training() const noexcept override {
    return training_slot_ && script_._ivalue()->getSlot(*training_slot_).toBool();
  }
  [[nodiscard]] std::shared_ptr<Module> clone(const std::optional<c10::Device>& device) const override {
    return std::make_shared<ScriptModule>(script_.deepcopy(device));
  }

  std::optional<c10::IValue> forward(const std::vector<at::Tensor>& inputs) {
    const torch::jit::Method method = script_.get_method("forward");
    const auto formals = c10::ArrayRef(method.function().getSchema().arguments()).slice(1);
    const auto is_optional = [](const c10::Argument& formal) { return formal.default_value().has_value(); };
    if (inputs.size() > formals.size() || !std::ranges::all_of(formals.slice(inputs.size()), is_optional)) {
      return std::nullopt;
    }
    // The profiling executor rewrites the graph between calls, into kernels that the recorder cannot see.
    const torch::jit::GraphOptimizerEnabledGuard as_written(false);
    return method({inputs.begin(), inputs.end()});
  }

 private:
  torch::jit::Module script_;
  std::optional<std::size_t> training_slot_;
};

}  // namespace

Original original_of(const torch::jit::Module& script) {
  return {std::make_shared<ScriptModule>(script), [](torch::nn::Module* module, std::vector<at::Tensor>& inputs) {
            return dynamic_cast<ScriptModule&>(*module).forward(inputs);
          }};
}

}  // namespace kiln::detail
