#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

namespace kiln::runtime {

/// What one step of a plan is.
struct StepInfo {
  /// The trace's ops that it computes, such as "linear+gelu".
  std::string label;
  bool generated = false;
  /// The floating-point operations of its contractions, for each call.
  double flops = 0;
};

struct StepTime : StepInfo {
  std::int64_t calls = 0;
  double seconds = 0;
};

/// Times the steps of every plan that this thread runs while it lives.
class StepProfiler {
 public:
  StepProfiler();
  ~StepProfiler();
  StepProfiler(const StepProfiler&) = delete;
  StepProfiler& operator=(const StepProfiler&) = delete;

  /// This thread's, or null.
  static StepProfiler* current();

  /// Steps are told apart by the address of `step`.
  void add(const StepInfo& step, double seconds);
  /// For an op that runs outside any plan. All its calls are one step.
  const StepInfo& step_for_op(const std::string& op) { return ops_.try_emplace(op, StepInfo{op}).first->second; }
  /// In the order in which they first ran.
  [[nodiscard]] const std::vector<StepTime>& steps() const { return steps_; }

 private:
  StepProfiler* outer_;
  std::vector<StepTime> steps_;
  std::unordered_map<const StepInfo*, std::size_t> places_;
  std::unordered_map<std::string, StepInfo> ops_;
};

/// Charges the time since the last lap to a step, where this thread is profiled.
class Stopwatch {
 public:
  explicit Stopwatch(StepProfiler* profiler) : profiler_(profiler) {
    if (profiler_ != nullptr) last_ = Clock::now();
  }
  void lap(const StepInfo& step) {
    if (profiler_ == nullptr) return;
    profiler_->add(step, std::chrono::duration<double>(Clock::now() - last_).count());
    last_ = Clock::now();
  }

 private:
  using Clock = std::chrono::steady_clock;
  StepProfiler* profiler_;
  Clock::time_point last_;
};

/// A table with a row for each step: microseconds a call, share of the whole, GFLOP/s and label.
std::string to_text(const std::vector<StepTime>& steps);

}  // namespace kiln::runtime
