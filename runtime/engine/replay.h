#pragma once

#include <c10/util/FunctionRef.h>

#include <exception>
#include <span>
#include <string>
#include <vector>

#include "runtime/engine/call.h"
#include "runtime/engine/store.h"

namespace kiln::runtime {

class GuardMissed : public std::exception {};

/// The host's call on `inputs`, with a loaded trace as its original. Running that may throw `GuardMissed`.
class Replay final : public Call {
 public:
  Replay(Call& host, std::span<const at::Tensor> inputs, const Entry& loaded)
      : Call(inputs, host.training()), host_(&host), loaded_(&loaded) {}

  const ir::Tree& arguments() override { return host_->arguments(); }
  bool has_arguments(const ir::Tree& tree) override { return host_->has_arguments(tree); }
  void unlocked(c10::function_ref<void()> work) override { host_->unlocked(work); }
  bool run_plan(const HostGuard* guard, c10::function_ref<void()> work) override {
    return host_->run_plan(guard, work);
  }
  void check_for_interrupt() override { host_->check_for_interrupt(); }
  void warn(const std::string& message) override { host_->warn(message); }
  [[nodiscard]] const Entry* replayed() const override { return loaded_; }

  void run_original() override;
  void begin_trace(bool revocable) override;
  std::span<const at::Tensor> traced_inputs() override { return distinct_.empty() ? inputs() : distinct_; }
  TracedRun end_trace() override { return {loaded_->guarded->results, outputs_}; }
  Outcome take_result() { return {loaded_->guarded, std::move(outputs_)}; }

 private:
  Call* host_;
  const Entry* loaded_;
  std::vector<at::Tensor> distinct_;
  std::vector<at::Tensor> outputs_;
};

/// The inputs with the strides that `specs` have, copied where they have others. Empty where one cannot be.
std::vector<at::Tensor> restrided(std::span<const at::Tensor> inputs, const std::vector<ir::InputSpec>& specs);

struct ReplayHandlers {
  /// Is given the host's call with a loaded trace as its original. Where a value guard of that trace misses, the run
  /// has no effect, an exception passes through this handler, and it is called again with the next trace.
  c10::function_ref<Outcome(Call&)> serve;
  /// Starts over with a call that was adapted to the traces: its inputs copied to their strides, or gradients turned
  /// off.
  c10::function_ref<Outcome(Call&)> restart;
};

/// Serves a call of a wrapper that has no original. The outcome always has a trace, unless `restart` gave none. Throws
/// `InputMismatch` where no loaded trace fits; `name` is the model's.
Outcome serve_from_loaded(const std::string& name, Call& call, const Store::Version& version, ReplayHandlers handlers);

}  // namespace kiln::runtime
