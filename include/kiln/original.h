#pragma once

#include <ATen/core/ivalue.h>
#include <kiln/export.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <concepts>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

namespace torch::jit {
struct Module;
}  // namespace torch::jit

/// How `compile` and `load` reach a model of any type. Nothing here is meant to be used directly.
namespace kiln::detail {

/// A model with its type erased.
struct Original {
  /// Null for a callable.
  std::shared_ptr<torch::nn::Module> module;
  /// Calls the model, which is `module` or a clone of it. Gives nothing where it takes another number of tensors.
  std::function<std::optional<c10::IValue>(torch::nn::Module*, std::vector<at::Tensor>&)> invoke;
};

inline constexpr std::size_t kMostArguments = 8;

template <std::size_t>
using TensorArgument = at::Tensor&;

template <typename Function, std::size_t... Index>
constexpr bool takes_tensors(std::index_sequence<Index...> /*positions*/) {
  return std::invocable<Function&, TensorArgument<Index>...>;
}

template <typename Function, std::size_t Count = 0>
constexpr bool takes_separate_tensors() {
  if constexpr (Count > kMostArguments) {
    return false;
  } else {
    return takes_tensors<Function>(std::make_index_sequence<Count>()) || takes_separate_tensors<Function, Count + 1>();
  }
}

template <typename Function, typename... Arguments>
c10::IValue boxed_result(Function& function, Arguments&... arguments) {
  using Result = std::invoke_result_t<Function&, Arguments&...>;
  if constexpr (std::is_void_v<Result>) {
    function(arguments...);
    return {};
  } else {
    static_assert(std::constructible_from<c10::IValue, Result>,
                  "kiln::compile needs a model that returns tensors: one, or a std::tuple or std::vector of them");
    return c10::IValue(function(arguments...));
  }
}

template <std::size_t Count = 0, typename Function>
std::optional<c10::IValue> invoke_spread(Function& function, std::vector<at::Tensor>& inputs) {
  if constexpr (Count > kMostArguments) {
    return std::nullopt;
  } else {
    if constexpr (takes_tensors<Function>(std::make_index_sequence<Count>())) {
      if (inputs.size() == Count) {
        return [&]<std::size_t... Index>(std::index_sequence<Index...>) {
          return boxed_result(function, inputs[Index]...);
        }(std::make_index_sequence<Count>());
      }
    }
    return invoke_spread<Count + 1>(function, inputs);
  }
}

template <typename Function>
std::optional<c10::IValue> invoke_with(Function& function, std::vector<at::Tensor>& inputs) {
  if constexpr (takes_separate_tensors<Function>()) {
    return invoke_spread(function, inputs);
  } else {
    static_assert(std::invocable<Function&, std::vector<at::Tensor>&>,
                  "kiln::compile needs a model that takes tensors: up to 8, or one std::vector of them");
    return boxed_result(function, inputs);
  }
}

template <std::derived_from<torch::nn::Module> Model>
Original original_of(std::shared_ptr<Model> model) {
  TORCH_CHECK(model != nullptr, "kiln was given a null module");
  return {std::move(model), [](torch::nn::Module* module, std::vector<at::Tensor>& inputs) {
            auto forward = [&typed = dynamic_cast<Model&>(*module)](
                               auto&... arguments) -> decltype(std::declval<Model&>().forward(arguments...)) {
              return typed.forward(arguments...);
            };
            return invoke_with(forward, inputs);
          }};
}

/// A TorchScript module, as `torch::jit::load` gives it.
KILN_API Original original_of(const torch::jit::Module& script);

/// A module holder, a module given by value, or a callable.
template <typename Target>
Original original_of(Target target) {  // NOLINT(performance-unnecessary-value-param): two of the three cases move it
  if constexpr (std::is_base_of_v<torch::detail::ModuleHolderIndicator, Target>) {
    return original_of(target.ptr());
  } else if constexpr (std::derived_from<Target, torch::nn::Module>) {
    return original_of(std::make_shared<Target>(std::move(target)));
  } else {
    return {nullptr, [function = std::make_shared<Target>(std::move(target))](torch::nn::Module* /*module*/,
                                                                              std::vector<at::Tensor>& inputs) {
              return invoke_with(*function, inputs);
            }};
  }
}

}  // namespace kiln::detail
