#include "runtime/api/wrapper.h"

#include <c10/core/GradMode.h>
#include <kiln/error.h>

#include <algorithm>
#include <unordered_map>

#include "runtime/api/sessions.h"
#include "runtime/api/tensor_call.h"
#include "runtime/sizes/describe.h"
#include "runtime/sizes/examples.h"
#include "runtime/sizes/ranges.h"
#include "runtime/support/fork_safety.h"

namespace kiln::runtime {
namespace {

/// Copies tensors so that those which were one stay one.
class TensorCopier {
 public:
  explicit TensorCopier(std::optional<c10::Device> device) : device_(device) {}

  void replace(at::Tensor& tensor) {
    auto& [source, copy] = copies_[tensor.unsafeGetTensorImpl()];
    if (!copy.defined()) {
      source = tensor;
      copy = tensor.detach().to(tensor.options().device(device_.value_or(tensor.device())), false, /*copy=*/true);
      copy.set_requires_grad(tensor.requires_grad());
    }
    tensor = copy;
  }

 private:
  std::optional<c10::Device> device_;
  std::unordered_map<const c10::TensorImpl*, std::pair<at::Tensor, at::Tensor>> copies_;
};

/// Null where the module does not say how, or is cloned as one of its base classes.
std::shared_ptr<torch::nn::Module> try_clone(const torch::nn::Module& module,
                                             const std::optional<c10::Device>& device) {
  try {
    auto copy = module.clone(device);
    const torch::nn::Module& cloned = *copy;
    return typeid(cloned) == typeid(module) ? copy : nullptr;
  } catch (const c10::Error& error) {
    if (error.msg().find("clone") == std::string::npos) throw;
    return nullptr;
  }
}

}  // namespace

Wrapper::Wrapper(const serialize::State& state, std::optional<detail::Original> original, const Commons& commons)
    : original_(std::move(original)),
      members_(original_ ? original_->module : skeleton_of(state.tensors)),
      tree_(std::make_shared<const ModuleTree>(original_ ? members_ : nullptr)),
      loaded_modes_(state.training),
      python_original_(original_ ? std::nullopt : state.original),
      engine_(contents_of(state), original_.has_value(), commons) {
  if (original_) {
    engine_.bind(weights_of(tree_.load()->table()));
  } else {
    members_->train(!loaded_modes_.empty() && loaded_modes_.front());
    forms_ = Forms(engine_.traces());
    for (const std::string& name : state.methods) methods_.try_emplace(name, state, name, commons);
    generation_ = state.generation;
  }
}

void Wrapper::show_in(torch::nn::Module& module) {
  shown_in_ = &module;
  mirror_members(members_.get(), module);
}

std::shared_ptr<const ModuleTree> Wrapper::synchronise() {
  auto known = tree_.load();
  if (known->is_current()) return known;

  auto now = std::make_shared<const ModuleTree>(members_);
  const bool has_other_modules = !now->has_modules_of(*known);
  if (has_other_modules) engine_.reset();
  engine_.bind(weights_of(now->table()));
  const auto same_tensor = [](const auto& a, const auto& b) { return a.tensor.is_same(b.tensor); };
  // Several threads may have noticed the change. A change of mode alone leaves the members for others to read.
  if (tree_.replace(known, now) &&
      (has_other_modules || !std::ranges::equal(now->table(), known->table(), same_tensor))) {
    const auto lock = support::brief_lock(this);
    mirror_members(members_.get(), *shown_in_);
  }
  return now;
}

const std::vector<bool>& Wrapper::modes(const ModuleTree& tree) const {
  return original_ ? tree.training() : loaded_modes_;
}

std::vector<at::Tensor> Wrapper::run(std::span<const at::Tensor> inputs, const std::stop_token& stop) {
  return run_as(inputs, forms_.for_positions(inputs, loaded_modes_), stop);
}

std::vector<at::Tensor> Wrapper::run(const std::map<std::string, at::Tensor>& inputs) {
  std::vector<at::Tensor> ordered;
  const ir::Tree* form = forms_.for_names(inputs, loaded_modes_, ordered);
  return run_as(ordered, form);
}

std::vector<at::Tensor> Wrapper::run_as(std::span<const at::Tensor> inputs, const ir::Tree* form,
                                        const std::stop_token& stop) {
  const auto tree = synchronise();
  TensorCall call(inputs, modes(*tree), original(), form, engine_.options());
  call.stop = &stop;
  call.check_for_interrupt();
  return call.outputs_of(engine_.call(call));
}

std::unique_ptr<Wrapper::Binding> Wrapper::bind(std::span<const at::Tensor> inputs) {
  const auto tree = synchronise();
  TensorCall call(inputs, modes(*tree), original(), forms_.for_positions(inputs, loaded_modes_), engine_.options());
  const std::unique_ptr<BoundPlan> plan = engine_.bind_plan(call);
  return plan ? std::make_unique<Binding>(Binding{std::move(*plan), engine_.commons().ledger, tree, changes_})
              : nullptr;
}

Wrapper::Method& Wrapper::method_named(const std::string& name) {
  if (const auto found = methods_.find(name); found != methods_.end()) return found->second;
  std::string names = "forward";
  for (const auto& [known, method] : methods_) names += ", " + known;
  throw InputMismatch(engine_.report().name + " has no method " + name + ". It has " + names +
                      ". Python's kiln.compile takes others as methods=.");
}

std::map<std::string, at::Tensor> Wrapper::call(const std::string& method,
                                                const std::map<std::string, at::Tensor>& inputs) {
  Method* other = method == "forward" ? nullptr : &method_named(method);
  Engine& engine = other != nullptr ? other->engine : engine_;
  std::vector<at::Tensor> ordered;
  const ir::Tree* form = (other != nullptr ? other->forms : forms_).for_names(inputs, loaded_modes_, ordered);
  TensorCall call(ordered, loaded_modes_, nullptr, form, engine.options());
  const Outcome outcome = engine.call(call);
  const std::vector<std::string> names = leaf_names(outcome.trace->results);
  std::map<std::string, at::Tensor> results;
  for (std::size_t i = 0; i < names.size(); ++i) results.emplace(names[i], outcome.outputs[i]);
  return results;
}

std::vector<at::Tensor> Wrapper::run_method(const std::string& name, std::span<const at::Tensor> inputs) {
  Method& method = method_named(name);
  TensorCall call(inputs, loaded_modes_, nullptr, method.forms.for_positions(inputs, loaded_modes_), engine_.options());
  return call.outputs_of(method.engine.call(call));
}

void Wrapper::warm_up(std::span<const at::Tensor> inputs) {
  warm_up_as(inputs, forms_.for_positions(inputs, loaded_modes_), Example::Given);
}

void Wrapper::warm_up_as(std::span<const at::Tensor> inputs, const ir::Tree* form, Example example) {
  const c10::AutoGradMode no_grad(false);
  const auto tree = synchronise();
  TensorCall call(inputs, modes(*tree), original(), form, engine_.options());
  engine_.warm_up(call, example);
}

void Wrapper::probe_ranges() {
  if (!original_ || engine_.options().assume_pure) return;
  const c10::AutoGradMode no_grad(false);
  const auto tree = synchronise();
  for (const auto& guarded : engine_.traces()) {
    for (std::size_t s = 0; s < guarded->trace.symbols.size() && guarded->signature.training == modes(*tree); ++s) {
      ir::GuardedTrace moved = *guarded;
      ir::Symbol& symbol = moved.trace.symbols[s];
      symbol.example = std::max<std::int64_t>(symbol.example, 2) + (symbol.example < symbol.highest ? 1 : -1);
      warm_up_on_examples(moved, [&](const std::vector<at::Tensor>& inputs) {
        TensorCall call(inputs, modes(*tree), original(), nullptr, engine_.options());
        static_cast<void>(engine_.probe(call));
      });
    }
  }
}

void Wrapper::warm_up_stored() {
  probe_ranges();
  const auto tree = synchronise();
  for (const auto& guarded : engine_.traces()) {
    if (guarded->signature.training != modes(*tree)) continue;
    warm_up_on_examples(*guarded, [&](const std::vector<at::Tensor>& inputs) {
      warm_up_as(inputs, original_ ? nullptr : &guarded->signature.arguments, Example::MadeUp);
    });
  }
  const c10::AutoGradMode no_grad(false);
  for (auto& named : methods_) {
    Engine& engine = named.second.engine;
    for (const auto& guarded : engine.traces()) {
      if (guarded->signature.training != loaded_modes_) continue;
      warm_up_on_examples(*guarded, [&](const std::vector<at::Tensor>& inputs) {
        TensorCall call(inputs, loaded_modes_, nullptr, &guarded->signature.arguments, engine.options());
        engine.warm_up(call, Example::MadeUp);
      });
    }
  }
}

void Wrapper::declare(DeclaredSizes sizes) {
  if (!original_) {
    throw Error(c10::str(sizes.is_batch ? "declare_dynamic_batch" : "declare_dynamic_sizes",
                         " needs the original, and this model runs from its traces."));
  }
  const c10::AutoGradMode no_grad(false);
  const auto tree = synchronise();
  declare_sizes(engine_, sizes, [&](std::span<const at::Tensor> inputs) {
    return std::make_unique<TensorCall>(inputs, modes(*tree), original(), nullptr, engine_.options());
  });
  if (engine_.options().assume_pure) return;
  const auto lock = support::brief_lock(this);
  declared_.push_back({std::move(sizes), modes(*tree)});
}

std::vector<std::string> Wrapper::renew_traces() {
  const c10::AutoGradMode no_grad(false);
  const auto tree = synchronise();
  const auto with_call = [&](std::span<const at::Tensor> inputs, const auto& use) {
    TensorCall call(inputs, modes(*tree), original(), nullptr, engine_.options());
    return use(call);
  };
  const auto record = [&](const std::vector<at::Tensor>& inputs) {
    with_call(inputs, [&](Call& call) { engine_.record_example(call); });
  };
  std::vector<Declared> declared;
  {
    const auto lock = support::brief_lock(this);
    declared = declared_;
  }
  std::erase_if(declared, [&](const Declared& one) { return one.modes != modes(*tree); });

  const auto stored = engine_.traces();
  Habit::Departures departures = engine_.take_departures(modes(*tree));
  if (departures.keeps_changing) {
    engine_.forget_traces();
    return {
        "The saved " + engine_.report().name +
        " holds no trace, because its ops or their scalars changed with each of its latest calls. Where you changed "
        "them yourself, call it once more before saving."};
  }
  // The calls within a range have no recorded call to be compared with.
  for (const Declared& one : declared) {
    departures.model_changed = departures.model_changed || !with_call(one.sizes.example, [&](Call& call) {
                                 return engine_.bears_out_its_ranges(call);
                               });
  }
  if (departures.model_changed) {
    engine_.forget_traces();
    {
      const auto lock = support::brief_lock(this);
      declared_.clear();
    }
    for (const Declared& one : declared) declare(one.sizes);
    for (const auto& guarded : stored) {
      const auto is_example = [&](const auto& inputs) { return takes_shapes_of(*guarded, inputs); };
      if (guarded->signature.training == modes(*tree) && guarded->trace.symbols.empty() &&
          std::ranges::none_of(departures.examples, is_example)) {
        warm_up_on_examples(*guarded, record);
      }
    }
  }
  std::ranges::for_each(departures.examples, record);
  return {};
}

serialize::State Wrapper::snapshot() {
  const auto tree = synchronise();
  serialize::State state = state_of(engine_, modes(*tree));
  state.original = python_original_;
  state.generation = generation_;
  for (const auto& [name, method] : methods_) {
    state.methods.push_back(name);
    const serialize::State own = state_of(method.engine, loaded_modes_);
    for (const auto& guarded : own.traces) adopt_trace(state, own, *guarded, name);
  }
  return state;
}

serialize::State Wrapper::snapshot_to_save() {
  std::vector<std::string> warnings;
  if (original_ && !engine_.options().assume_pure) warnings = renew_traces();
  serialize::State state = snapshot();
  if (warnings.empty()) warnings = save_warnings(state, engine_.reason_for_no_trace());
  for (const std::string& warning : warnings) TORCH_WARN(warning);
  return state;
}

std::unique_ptr<Wrapper> Wrapper::clone(const std::optional<c10::Device>& device) {
  serialize::State state = snapshot();
  std::optional<detail::Original> original = original_;
  if (original && original->module) {
    original->module = try_clone(*original->module, device);
    if (!original->module) original.reset();
  }
  // A cloned original brings tensors of its own, which the constructor binds by name.
  if (!original) {
    TensorCopier copier(device);
    for (serialize::TableEntry& row : state.tensors) copier.replace(row.tensor);
    if (state.original) {
      for (at::Tensor& tensor : state.original->tensors) copier.replace(tensor);
    }
  }
  return std::make_unique<Wrapper>(state, std::move(original));
}

std::unique_ptr<Wrapper> Wrapper::session() {
  serialize::State state = original_ ? snapshot_to_save() : snapshot();
  separate_written_tensors(state);
  return std::make_unique<Wrapper>(state, std::nullopt, engine_.commons().for_session());
}

std::vector<std::shared_ptr<const ir::GuardedTrace>> Wrapper::traces() const {
  auto all = engine_.traces();
  for (const auto& [name, method] : methods_) std::ranges::copy(method.engine.traces(), std::back_inserter(all));
  return all;
}

Report Wrapper::report() const {
  Report report = engine_.report();
  for (const auto& [name, method] : methods_) {
    if (name.starts_with("generate.")) continue;
    std::ranges::copy(method.engine.report().signatures, std::back_inserter(report.signatures));
  }
  return report;
}

void Wrapper::reset() {
  ++*changes_;
  engine_.reset();
  for (auto& [name, method] : methods_) method.engine.reset();
}

void Wrapper::train(bool on) {
  ++*changes_;
  if (members_) members_->train(on);
  loaded_modes_.assign(loaded_modes_.size(), on);
}

bool Wrapper::is_empty() const { return !original_ && traces().empty() && ModuleTree(members_).table().empty(); }

}  // namespace kiln::runtime
