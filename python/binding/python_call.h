#pragma once

#include <string>
#include <vector>

#include "python/binding/dispatcher.h"
#include "python/binding/flatten.h"
#include "runtime/call.h"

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

class PythonCall final : public runtime::Call {
 public:
  /// With `compile_children`, a run of the original that is not recorded goes through its compiled children.
  PythonCall(Dispatcher& dispatcher, const CallSite& site, const std::vector<bool>& training, bool compile_children);

  const ir::Tree& arguments() override { return *site_->tree; }
  void run_original() override;
  [[nodiscard]] bool is_tentative() const override { return !site_->flattened.varied.empty(); }
  void begin_trace() override;
  runtime::TracedRun end_trace() override;
  void note_captures(std::span<const at::Tensor> captures) override { guard_->leave_out(captures); }
  std::string location() override;
  void unlocked(c10::function_ref<void()> work) override;
  void warn(const std::string& message) override;

  [[nodiscard]] bool was_recorded() const { return guard_ != nullptr; }
  /// What the original returned, where it ran.
  [[nodiscard]] const py::object& result() const { return result_; }

 private:
  Dispatcher* dispatcher_;
  const CallSite* site_;
  bool compile_children_;
  CallFacts facts_;
  CallScope scope_;
  py::object watch_;
  std::shared_ptr<StateGuard> guard_;
  py::object contents_before_;
  py::object result_;
};

}  // namespace kiln::python
