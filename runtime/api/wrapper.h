#pragma once

#include <kiln/compiled.h>
#include <kiln/original.h>

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "runtime/api/dynamic_sizes.h"
#include "runtime/api/forms.h"
#include "runtime/api/module_tree.h"
#include "runtime/api/saved_state.h"
#include "runtime/plan/bound_plan.h"
#include "runtime/support/published.h"

namespace kiln::runtime {

/// What lies behind a `CompiledImpl`: an engine, kept in step with a C++ module or standing on its own.
class Wrapper {
 public:
  /// Where there is an original, the state's parameters and buffers are its own.
  Wrapper(const serialize::State& state, std::optional<detail::Original> original, const Commons& commons = {});

  ~Wrapper() { ++*changes_; }
  Wrapper(const Wrapper&) = delete;
  Wrapper& operator=(const Wrapper&) = delete;

  static Wrapper& of(const CompiledImpl& module) { return *module.wrapper_; }

  /// Keeps `module` showing the members of the model.
  void show_in(torch::nn::Module& module);

  /// A plan that is bound to a call, with all else that it rests on.
  struct Binding {
    /// It takes no lock.
    [[nodiscard]] bool is_current() const { return *changes == changes_seen && tree->is_current(); }

    BoundPlan plan;
    std::shared_ptr<Ledger> ledger;
    std::shared_ptr<const ModuleTree> tree;
    std::shared_ptr<const std::atomic<std::uint64_t>> changes;
    std::uint64_t changes_seen = *changes;
  };
  /// Null where `Engine::bind_plan` is.
  [[nodiscard]] std::unique_ptr<Binding> bind(std::span<const at::Tensor> inputs);

  std::vector<at::Tensor> run(std::span<const at::Tensor> inputs, const std::stop_token& stop = {});
  std::vector<at::Tensor> run(const std::map<std::string, at::Tensor>& inputs);
  std::map<std::string, at::Tensor> call(const std::string& method, const std::map<std::string, at::Tensor>& inputs);
  /// For one of the file's methods other than `forward`.
  std::vector<at::Tensor> run_method(const std::string& name, std::span<const at::Tensor> inputs);
  void warm_up(std::span<const at::Tensor> inputs);
  void warm_up_stored();
  void declare(DeclaredSizes sizes);

  /// Warns of what the state would lack once loaded.
  [[nodiscard]] serialize::State snapshot_to_save();
  [[nodiscard]] std::unique_ptr<Wrapper> clone(const std::optional<c10::Device>& device);
  [[nodiscard]] std::unique_ptr<Wrapper> session();

  /// These three cover all methods.
  [[nodiscard]] std::vector<std::shared_ptr<const ir::GuardedTrace>> traces() const;
  [[nodiscard]] Report report() const;
  void reset();

  void train(bool on);
  /// Whether it has neither an original nor anything loaded.
  [[nodiscard]] bool is_empty() const;

  /// The original module, or the modules that hold a loaded model's tensors. Null for a callable.
  [[nodiscard]] const std::shared_ptr<torch::nn::Module>& members() const { return members_; }
  [[nodiscard]] Engine& engine() { return engine_; }
  [[nodiscard]] const std::optional<serialize::Generation>& generation() const { return generation_; }

 private:
  struct Declared {
    DeclaredSizes sizes;
    std::vector<bool> modes;
  };

  struct Method {
    Method(const serialize::State& state, const std::string& name, const Commons& commons)
        : engine(contents_of(state, name), /*has_original=*/false, commons) {}

    Engine engine;
    Forms forms{engine.traces()};
  };

  Method& method_named(const std::string& name);
  serialize::State snapshot();
  /// Shows the follower a second value of each symbol, so that a warm-up builds plans for all values.
  void probe_ranges();
  /// Traces again where followed calls have shown that the stored traces are not all that the original does. Returns a
  /// warning where none can be.
  std::vector<std::string> renew_traces();
  /// The original's tree as it is now, of which the engine has been told.
  std::shared_ptr<const ModuleTree> synchronise();
  [[nodiscard]] const std::vector<bool>& modes(const ModuleTree& tree) const;
  [[nodiscard]] const detail::Original* original() const { return original_ ? &*original_ : nullptr; }
  std::vector<at::Tensor> run_as(std::span<const at::Tensor> inputs, const ir::Tree* form,
                                 const std::stop_token& stop = {});
  void warm_up_as(std::span<const at::Tensor> inputs, const ir::Tree* form, Example example);

  std::optional<detail::Original> original_;
  std::shared_ptr<torch::nn::Module> members_;
  torch::nn::Module* shown_in_ = nullptr;
  Published<ModuleTree> tree_;
  /// Counts what outdates a binding and does not show in the tree: a change of mode, a reset and this object's end.
  std::shared_ptr<std::atomic<std::uint64_t>> changes_ = std::make_shared<std::atomic<std::uint64_t>>(0);
  /// Guarded by `support::brief_lock` on this object.
  std::vector<Declared> declared_;

  /// These serve a model without its original.
  std::vector<bool> loaded_modes_;
  Forms forms_;
  std::optional<serialize::OpaqueOriginal> python_original_;
  std::map<std::string, Method> methods_;
  std::optional<serialize::Generation> generation_;

  /// That of `forward`.
  Engine engine_;
};

}  // namespace kiln::runtime
