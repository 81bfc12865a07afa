#include "runtime/record/skimming.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <bit>
#include <map>
#include <unordered_map>

#include "runtime/record/eligibility.h"
#include "runtime/record/interception.h"
#include "runtime/record/op_traits.h"
#include "runtime/support/memory.h"

namespace kiln::record {
namespace {

class Skimmer final : public OpObserver {
 public:
  explicit Skimmer(std::span<const at::Tensor> inputs) {
    for (const at::Tensor& input : inputs) note_dependent(input);
  }

  void on_op(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack, c10::function_ref<void()> run) override {
    const c10::FunctionSchema& schema = op.schema();
    const auto arguments = torch::jit::last(stack, schema.arguments().size());
    Question question{{reinterpret_cast<std::intptr_t>(&schema)}};
    for (const c10::IValue& argument : arguments) add(question, argument);
    if (!question.depends_on_inputs) return run();

    const auto known = question.is_complete ? answers_.find(question.words) : answers_.end();
    if (known != answers_.end()) {
      const Answer& answer = known->second;
      torch::jit::drop(stack, arguments.size());
      stack.emplace_back(at::Tensor(at::detail::empty_strided_cpu(answer.sizes, answer.strides, answer.dtype)));
      return note_dependent(stack.back().toTensor());
    }
    const bool may_skip = question.is_complete && schema.returns().size() == 1 && only_computes(op, arguments);
    run();
    for (const c10::IValue& result : torch::jit::last(stack, schema.returns().size())) {
      if (!result.isTensor() || unusual_kind(result.toTensor()) != nullptr) continue;
      const at::Tensor& tensor = result.toTensor();
      const bool is_new = std::ranges::count(question.allocations, support::allocation_of(tensor)) == 0 &&
                          !tensor.is_view() && support::storage_of(tensor).nbytes() == tensor.nbytes();
      if (may_skip && is_new && tensor.is_floating_point() && !tensor.requires_grad())
        answers_.emplace(question.words, Answer{tensor.scalar_type(), tensor.sizes().vec(), tensor.strides().vec()});
      note_dependent(tensor);
    }
  }

 private:
  /// An op with all of its arguments but their elements.
  struct Question {
    std::vector<std::int64_t> words;
    c10::SmallVector<const c10::StorageImpl*, 4> allocations;
    bool depends_on_inputs = false;
    bool is_complete = true;
  };
  struct Answer {
    c10::ScalarType dtype = c10::kFloat;
    std::vector<std::int64_t> sizes;
    std::vector<std::int64_t> strides;
  };

  static bool only_computes(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
    const OpTraits traits = traits_of(op, arguments);
    return traits.role == OpTraits::Role::Ordinary && traits.writes.empty() && !traits.random &&
           !traits.changes_metadata && !traits.sizes_depend_on_values;
  }

  void add(Question& question, const c10::IValue& argument) const {
    std::vector<std::int64_t>& words = question.words;
    if (argument.isTensor() && unusual_kind(argument.toTensor()) == nullptr) {
      const at::Tensor& tensor = argument.toTensor();
      question.allocations.push_back(support::allocation_of(tensor));
      question.depends_on_inputs |= dependent_.contains(question.allocations.back());
      words.insert(words.end(), {0, static_cast<std::int64_t>(tensor.scalar_type()), tensor.dim(),
                                 tensor.requires_grad(), tensor.unsafeGetTensorImpl()->is_wrapped_number()});
      words.insert(words.end(), tensor.sizes().begin(), tensor.sizes().end());
      words.insert(words.end(), tensor.strides().begin(), tensor.strides().end());
    } else if (argument.isList()) {
      words.insert(words.end(), {1, std::ssize(argument.toListRef())});
      for (const c10::IValue& item : argument.toListRef()) add(question, item);
    } else if (argument.isInt()) {
      words.insert(words.end(), {2, argument.toInt()});
    } else if (argument.isDouble()) {
      words.insert(words.end(), {3, std::bit_cast<std::int64_t>(argument.toDouble())});
    } else if (argument.isBool()) {
      words.push_back(argument.toBool() ? 4 : 5);
    } else if (argument.isString()) {
      words.insert(words.end(), {6, std::ssize(argument.toStringRef())});
      words.insert(words.end(), argument.toStringRef().begin(), argument.toStringRef().end());
    } else {
      words.push_back(7);
      question.is_complete &= argument.isNone() || (argument.isTensor() && !argument.toTensor().defined());
    }
  }

  void note_dependent(const at::Tensor& tensor) {
    dependent_.try_emplace(support::allocation_of(tensor), support::storage_of(tensor).getWeakStorageImpl());
  }

  std::map<std::vector<std::int64_t>, Answer> answers_;
  /// The weak references keep the addresses from being reused.
  std::unordered_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> dependent_;
};

}  // namespace

void skim(std::span<const at::Tensor> inputs, c10::function_ref<void()> model) {
  Skimmer skimmer(inputs);
  const Interception interception(skimmer);
  model();
}

}  // namespace kiln::record
