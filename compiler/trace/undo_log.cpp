#include "compiler/trace/undo_log.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <c10/core/InferenceMode.h>

#include <mutex>
#include <ranges>

#include "compiler/trace/eligibility.h"

namespace kiln::trace {

void UndoLog::note(const OpTraits& traits, c10::ArrayRef<c10::IValue> arguments) {
  for (const OpTraits::Write& write : traits.writes) keep(arguments[write.argument]);
  if (traits.random && !generator_state_.defined()) {
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const std::lock_guard lock(generator.mutex());
    generator_state_ = generator.get_state();
  }
}

void UndoLog::keep(const c10::IValue& argument) {
  if (argument.isList()) {
    for (const c10::IValue& item : argument.toListRef()) keep(item);
  } else if (argument.isTensor() && unusual_kind(argument.toTensor()) == nullptr) {
    at::Tensor target = argument.toTensor().variable_data();
    // `copy_` refuses an expanded tensor, which `fill_` accepts.
    for (std::int64_t d = 0; d < target.dim(); ++d) {
      if (target.stride(d) == 0 && target.size(d) > 1) target = target.narrow(d, 0, 1);
    }
    copies_.emplace_back(target, target.clone());
  }
}

void UndoLog::roll_back() {
  for (const auto& [target, values] : copies_ | std::views::reverse) {
    const c10::InferenceMode mode(target.is_inference());
    target.copy_(values);
  }
  copies_.clear();
  if (generator_state_.defined()) {
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const std::lock_guard lock(generator.mutex());
    generator.set_state(std::exchange(generator_state_, {}));
  }
}

}  // namespace kiln::trace
