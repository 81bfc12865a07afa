#pragma once

#include <c10/util/FunctionRef.h>

#include <span>
#include <string>
#include <vector>

#include "runtime/engine/call.h"
#include "runtime/engine/recorded_call.h"
#include "runtime/plan/interpreter.h"

namespace kiln::runtime {

/// The host's call on `inputs`, with a stored trace as its original. Running that may throw `GuardMissed`.
class ReplayCall final : public Call {
 public:
  ReplayCall(Call& host, std::span<const at::Tensor> inputs, const BoundTrace& trace)
      : Call(inputs, host.training()), host_(&host), trace_(&trace) {}

  const ir::Tree& arguments() override { return host_->arguments(); }
  bool has_arguments(const ir::Tree& tree) override { return host_->has_arguments(tree); }
  void unlocked(c10::function_ref<void()> work) override { host_->unlocked(work); }
  bool run_plan(const HostGuard* guard, c10::function_ref<void()> work) override {
    return host_->run_plan(guard, work);
  }
  void check_for_interrupt() override { host_->check_for_interrupt(); }
  void pass_on_interrupt(const std::exception& error) override { host_->pass_on_interrupt(error); }
  void warn(const std::string& message) override { host_->warn(message); }
  [[nodiscard]] bool is_replay() const override { return true; }

  void run_original() override;
  void begin_trace(bool revocable) override;
  std::span<const at::Tensor> traced_inputs() override { return distinct_.empty() ? inputs() : distinct_; }
  HostFindings end_trace() override { return {trace_->guarded->results, outputs_}; }

  /// Records the replay. Where the trace has symbols, the replacement is the entry for all of their values.
  RecordedCall record(const Weights& weights, bool is_dry_run);
  Outcome take_result() { return {trace_->guarded, std::move(outputs_)}; }

 private:
  Call* host_;
  const BoundTrace* trace_;
  std::vector<at::Tensor> distinct_;
  std::vector<at::Tensor> outputs_;
};

/// The inputs with the strides that `specs` have, copied where they have others. Empty where one cannot be.
std::vector<at::Tensor> restrided(std::span<const at::Tensor> inputs, const std::vector<ir::InputSpec>& specs);

}  // namespace kiln::runtime
