#include "runtime/api/forms.h"

#include <kiln/error.h>

#include <algorithm>
#include <set>

#include "compiler/ir/identical.h"
#include "runtime/sizes/describe.h"
#include "runtime/sizes/ranges.h"

namespace kiln::runtime {
namespace {

using Form = Forms::Form;

/// The constants other than None, which a C++ caller cannot have meant to choose among.
std::int64_t count_choices(const ir::Tree& tree) {
  std::int64_t count = std::holds_alternative<std::monostate>(tree.constant.value) ? 0 : 1;
  for (const ir::Tree& child : tree.children) count += count_choices(child);
  return count;
}

template <typename Names>
std::string joined_names(const Names& names) {
  return "(" + c10::Join(", ", names) + ")";
}

/// Among forms with the call's count or names: the one that `fits`, or any where none does, since the engine then
/// explains the mismatch.
template <typename Fits>
const Form& choose(const std::vector<const Form*>& forms, const Fits& fits) {
  const Form* best = nullptr;
  const Form* rival = nullptr;
  for (const Form* form : forms) {
    if (!fits(*form) || (best != nullptr && ir::identical(best->arguments(), form->arguments()))) continue;
    if (best == nullptr || count_choices(form->arguments()) < count_choices(best->arguments())) {
      best = form;
      rival = nullptr;
    } else if (count_choices(form->arguments()) == count_choices(best->arguments())) {
      rival = form;
    }
  }
  if (rival != nullptr) {
    throw InputMismatch(
        "Two stored traces fit these tensors, and differ in arguments that C++ cannot pass:\n  " +
        describe(*best->guarded) + "\n  " + describe(*rival->guarded) +
        "\nPass the inputs by name if their names differ, or save a model that has only one of the two.");
  }
  return best != nullptr ? *best : *forms.front();
}

bool takes(const Form& form, std::span<const at::Tensor> inputs, const std::vector<bool>& training) {
  const ir::Signature& signature = form.guarded->signature;
  return signature.training == training && takes_shapes_of(*form.guarded, inputs);
}

}  // namespace

Forms::Forms(const std::vector<std::shared_ptr<const ir::GuardedTrace>>& traces) {
  for (const auto& guarded : traces) {
    forms_.push_back({guarded, leaf_names(guarded->signature.arguments)});
    is_uniform_ = is_uniform_ && ir::identical(forms_.front().arguments(), forms_.back().arguments());
  }
}

const ir::Tree* Forms::for_positions(std::span<const at::Tensor> inputs, const std::vector<bool>& training) const {
  if (is_uniform_) {
    return !forms_.empty() && forms_.front().names.size() == inputs.size() ? &forms_.front().arguments() : nullptr;
  }
  std::vector<const Form*> counted;
  for (const Form& form : forms_) {
    if (form.names.size() == inputs.size()) counted.push_back(&form);
  }
  if (counted.empty()) return nullptr;
  return &choose(counted, [&](const Form& form) { return takes(form, inputs, training); }).arguments();
}

const ir::Tree* Forms::for_names(const std::map<std::string, at::Tensor>& inputs, const std::vector<bool>& training,
                                 std::vector<at::Tensor>& ordered) const {
  std::vector<const Form*> named;
  for (const Form& form : forms_) {
    const auto is_given = [&](const std::string& name) { return inputs.contains(name); };
    if (form.names.size() == inputs.size() && std::ranges::all_of(form.names, is_given)) named.push_back(&form);
  }
  if (named.empty()) {
    std::vector<std::string> given;
    given.reserve(inputs.size());
    for (const auto& [name, tensor] : inputs) given.push_back(name);
    std::set<std::string> stored;
    for (const Form& form : forms_) stored.insert(joined_names(form.names));
    std::string message = "No stored trace takes inputs with these names.\n  given:  " + joined_names(given);
    for (const std::string& names : stored) message += "\n  stored: " + names;
    throw InputMismatch(stored.empty() ? message + "\nOnly a model that runs from its traces takes inputs by name."
                                       : message);
  }

  const auto in_order_of = [&](const Form& form) {
    std::vector<at::Tensor> tensors;
    tensors.reserve(inputs.size());
    for (const std::string& name : form.names) tensors.push_back(inputs.at(name));
    return tensors;
  };
  const Form& form = choose(named, [&](const Form& other) { return takes(other, in_order_of(other), training); });
  ordered = in_order_of(form);
  return &form.arguments();
}

}  // namespace kiln::runtime
