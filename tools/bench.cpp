#include <ATen/Parallel.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <sstream>

#include "runtime/api/measure_precision.h"
#include "runtime/plan/profile.h"
#include "runtime/sizes/describe.h"
#include "runtime/sizes/ranges.h"
#include "runtime/support/decimals.h"
#include "tools/commands.h"
#include "tools/output.h"
#include "tools/saved_model.h"

namespace kiln::tools {
namespace {

using Clock = std::chrono::steady_clock;

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

/// Each call's milliseconds, sorted.
std::vector<double> time_calls(const std::function<void()>& call, double seconds) {
  constexpr std::size_t kFewestCalls = 5;
  std::vector<double> times;
  const Clock::time_point begin = Clock::now();
  while (times.size() < kFewestCalls || milliseconds_since(begin) < seconds * 1000) {
    const Clock::time_point start = Clock::now();
    call();
    times.push_back(milliseconds_since(start));
  }
  std::ranges::sort(times);
  return times;
}

double percentile(const std::vector<double>& sorted, std::size_t percent) {
  return sorted[sorted.size() * percent / 100];
}

struct Measurements {
  std::string signature;
  int threads = 0;
  double load = 0;
  double first_call = 0;
  std::vector<double> calls;
  std::vector<runtime::StepTime> steps;
  Report report;
  std::optional<PrecisionError> error;
};

Measurements measure(const CallOptions& options, double seconds) {
  Measurements measured;
  const Clock::time_point load_start = Clock::now();
  const serialize::State state = load_to_run(options);
  measured.load = milliseconds_since(load_start);

  const PreparedCall prepared =
      options.inputs.empty() ? call_on_made_up_inputs(state, options) : call_on_files(state, options);
  runtime::Engine engine(runtime::contents_of(state, prepared.trace->method), /*has_original=*/false);
  const auto call = [&] { prepared(engine); };
  const Clock::time_point call_start = Clock::now();
  call();
  measured.first_call = milliseconds_since(call_start);
  time_calls(call, seconds / 10);
  measured.calls = time_calls(call, seconds);
  runtime::StepProfiler profiler;
  time_calls(call, seconds / 4);
  measured.steps = profiler.steps();

  measured.signature = state.name + (prepared.trace->method.empty() ? "" : ".") + runtime::describe(*prepared.trace);
  const ir::Trace& trace = prepared.trace->trace;
  for (std::size_t s = 0; s < trace.symbols.size(); ++s) {
    const std::int64_t value = runtime::RangeFit(trace, prepared.inputs).symbols[s];
    measured.signature += (s == 0 ? "; at " : ", ") + trace.symbols[s].name + "=" + std::to_string(value);
  }
  measured.threads = std::min(at::get_num_threads(), state.options.threads > 0 ? state.options.threads : INT_MAX);
  measured.report = engine.report();
  if (options.precision.value_or(Precision::Full) != Precision::Full)
    measured.error = runtime::measure_precision(
        engine, [&] { return PreparedCall{prepared.trace, runtime::copies_of(prepared.inputs)}(engine).outputs; });
  return measured;
}

nlohmann::json error_as_json(const PrecisionError& error) {
  nlohmann::json layers = nlohmann::json::array();
  for (const auto& [name, relative] : error.layers) layers.push_back({{"name", name}, {"relative", relative}});
  return {{"relative", error.relative}, {"largest", error.largest}, {"layers", layers}};
}

nlohmann::json measurements_as_json(const Measurements& measured) {
  nlohmann::json steps = nlohmann::json::array();
  for (const runtime::StepTime& step : measured.steps) {
    steps.push_back({{"label", step.label},
                     {"generated", step.generated},
                     {"flops", step.flops},
                     {"mean_ms", 1000 * step.seconds / static_cast<double>(step.calls)}});
  }
  return {{"signature", measured.signature},
          {"threads", measured.threads},
          {"load_ms", measured.load},
          {"first_call_ms", measured.first_call},
          {"compile_seconds", measured.report.compile_seconds},
          {"calls", measured.calls.size()},
          {"min_ms", measured.calls.front()},
          {"median_ms", percentile(measured.calls, 50)},
          {"p99_ms", percentile(measured.calls, 99)},
          {"compiled_calls", measured.report.compiled_calls},
          {"fallback_calls", measured.report.fallback_calls},
          {"precision_error", measured.error ? error_as_json(*measured.error) : nlohmann::json()},
          {"steps", steps}};
}

void print_measurements(const Measurements& measured) {
  using runtime::with_decimals;
  print_line(measured.signature, "; threads: ", measured.threads);
  print_line("load        ", with_decimals(measured.load, 4, 10), " ms");
  print_line("first call  ", with_decimals(measured.first_call, 4, 10), " ms, which compiles");
  for (const std::string phase : {"trace", "optimise", "generate", "pack"}) {
    print_line("  ", phase, std::string(10 - phase.size(), ' '),
               with_decimals(1000 * measured.report.compile_seconds.at(phase), 4, 10), " ms");
  }
  print_line("latency     ", with_decimals(percentile(measured.calls, 50), 4, 10), " ms, the median of ",
             measured.calls.size(), " calls (least ", with_decimals(measured.calls.front(), 4), ", 99th percentile ",
             with_decimals(percentile(measured.calls, 99), 4), ")");
  for (const std::string& reason : measured.report.fallback_reasons) print_line("not compiled, because " + reason);

  std::stringstream table;
  if (measured.error) table << "\n" << *measured.error;
  if (!measured.steps.empty()) table << "\n" << runtime::to_text(measured.steps);
  for (std::string row; std::getline(table, row);) print_line(row);
}

}  // namespace

void bench(const CallOptions& options, double seconds, bool as_json) {
  const Measurements measured = measure(options, seconds);
  if (as_json) {
    print_json(measurements_as_json(measured));
  } else {
    print_measurements(measured);
  }
}

}  // namespace kiln::tools
