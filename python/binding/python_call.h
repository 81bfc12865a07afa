#pragma once

#include <string>
#include <vector>

#include "python/binding/dispatcher.h"
#include "python/binding/flatten.h"
#include "runtime/engine/call.h"

namespace kiln::python {

/// A call as Python made it, and what it has been taken apart into.
struct CallSite {
  py::handle host;
  py::handle args;
  py::handle kwargs;
  Flattener flattened;
  const ir::Tree* tree = nullptr;

  void describe(const Parameters& parameters) { tree = &flattened.describe_call(parameters, args, kwargs); }
};

/// Ends a call that is about to be recorded under an outdated table of weights, so that it can start again.
class OutdatedTable : public std::exception {};

class PythonCall final : public runtime::Call {
 public:
  PythonCall(Dispatcher& dispatcher, const CallSite& site, const std::vector<bool>& training);

  const ir::Tree& arguments() override { return *site_->tree; }
  void run_original() override;
  [[nodiscard]] bool is_tentative() const override { return !site_->flattened.varied.empty(); }
  [[nodiscard]] bool is_training_step() const override;
  void begin_trace(bool revocable) override;
  runtime::HostFindings end_trace() override;
  runtime::HostChanges begin_take_back() override;
  void note_captures(std::span<const at::Tensor> captures) override {
    if (!has_earlier_guard_) guard_->leave_out(captures);
  }
  std::string location() override;
  void unlocked(c10::function_ref<void()> work) override;
  bool run_plan(const runtime::HostGuard* guard, c10::function_ref<void()> work) override;
  void check_for_interrupt() override;
  void pass_on_interrupt(const std::exception& error) override;
  void warn(const std::string& message) override;

  [[nodiscard]] bool was_recorded() const { return guard_ != nullptr; }
  /// What the original returned, where it ran.
  [[nodiscard]] const py::object& result() const { return result_; }

 private:
  void read_findings(runtime::HostFindings& run, const Flattener& results, bool rebound);
  /// Takes the guard of a run at other sizes, if one covers this run.
  bool adopt_earlier_guard(runtime::HostFindings& run);

  Dispatcher* dispatcher_;
  const CallSite* site_;
  std::uint64_t bindings_made_;
  CallFacts facts_;
  CallScope scope_;
  /// Those of the latest recorded run, which has one or both.
  py::object watch_;
  std::unique_ptr<CodePath> path_;
  bool is_recording_ = false;
  bool is_step_ = false;
  std::shared_ptr<StateGuard> guard_;
  bool has_earlier_guard_ = false;
  py::object contents_before_;
  py::object result_;
  /// In milliseconds: when Python last had the chance to handle signals.
  std::int64_t signals_checked_at_ = 0;
};

}  // namespace kiln::python
