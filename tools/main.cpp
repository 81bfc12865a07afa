#include <c10/util/Exception.h>
#include <torch/version.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "serialize/program/spelling.h"
#include "serialize/support/text.h"
#include "tools/commands.h"

namespace kiln::tools {
namespace {

constexpr int kFailed = 1;
constexpr int kMisused = 2;

void add_call_options(CLI::App& command, CallOptions& options) {
  command.add_option("FILE", options.file, "A saved model")->required();
  command.add_option("-i,--input", options.inputs, "A .npy file for the named or the next input, or an .npz of inputs")
      ->type_name("[NAME=]PATH")
      ->allow_extra_args(false);
  command.add_option("--trace", options.trace, "Which trace to run, as `kiln inspect` numbers them");
  command.add_option("--threads", options.threads, "How many threads to use")->check(CLI::Range(1, 4096));
  command.add_flag("--map", options.map, "Map the file instead of reading it, and skip the weights' checksums");
  const auto choose_precision = [&](const std::string& name) {
    using serialize::spelling::kPrecisions;
    options.precision = static_cast<Precision>(std::ranges::find(kPrecisions, name) - kPrecisions.begin());
  };
  command
      .add_option_function<std::string>("--precision", choose_precision,
                                        "Compute in this precision. bench says what it costs")
      ->check(CLI::IsMember(
          std::vector<std::string>(serialize::spelling::kPrecisions.begin(), serialize::spelling::kPrecisions.end())));
  command.add_option("--full-precision", options.full_precision, "Leave this layer out of the lower precision")
      ->type_name("LAYER")
      ->allow_extra_args(false);
  command.add_option("--allow-op", options.allowed_ops, "Trust the file with an op that is not on the allowlist")
      ->type_name("OP")
      ->allow_extra_args(false);
}

void add_inspect(CLI::App& app, InspectOptions& options) {
  using Form = InspectOptions::Form;
  CLI::App* command = app.add_subcommand("inspect", "Show what a saved model holds. Runs nothing from it");
  command->add_option("FILE", options.file, "A saved model")->required();
  CLI::Option* json = command->add_flag_callback("--json", [&] { options.form = Form::Json; }, "Print JSON");
  const auto choose_graph = [&](const std::string& form) {
    options.form = form == "dot" ? Form::Graphviz : Form::Text;
  };
  CLI::Option* graph =
      command
          ->add_option_function<std::string>("--graph", choose_graph, "Print the traces' ops, as text or for Graphviz")
          ->check(CLI::IsMember({"text", "dot"}))
          ->excludes(json);
  command->add_option("--trace", options.trace, "Print the graph of this trace alone")->needs(graph);
  command->callback([&] { inspect(options); });
}

/// Messages hold names from the file, and LibTorch's quote them as they are.
int report_failure(const std::string& message) {
  std::istringstream lines(message.starts_with("kiln") ? message : "kiln: " + message);
  for (std::string line; std::getline(lines, line);) std::cerr << serialize::printable(line) << '\n';
  return kFailed;
}

int run_command_line(int argc, char** argv) {
  CLI::App app("Looks into, runs and times models that kiln saved.", "kiln");
  app.set_version_flag("--version", "kiln " KILN_VERSION " (PyTorch " TORCH_VERSION ")");
  app.require_subcommand(0, 1);

  InspectOptions inspect_options;
  add_inspect(app, inspect_options);

  CallOptions call;
  std::vector<std::string> outputs;
  CLI::App* run_command = app.add_subcommand("run", "Run a saved model on .npy or .npz files");
  add_call_options(*run_command, call);
  run_command
      ->add_option("-o,--output", outputs,
                   "Where to write the named output, or else the next one. With none, print all")
      ->type_name("[NAME=]PATH")
      ->allow_extra_args(false);
  run_command->callback([&] { run(call, outputs); });

  double seconds = 1;
  bool as_json = false;
  CLI::App* bench_command = app.add_subcommand("bench", "Time a saved model, on made-up inputs unless some are given");
  add_call_options(*bench_command, call);
  bench_command->add_option("--seconds", seconds, "How long to measure latency")
      ->check(CLI::Range(0.0, 3600.0))
      ->capture_default_str();
  bench_command->add_flag("--json", as_json, "Print JSON");
  bench_command->callback([&] { bench(call, seconds, as_json); });

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kMisused;
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return kMisused;
  }
  return std::cout.flush() ? 0 : report_failure("writing to standard output failed");
}

}  // namespace
}  // namespace kiln::tools

int main(int argc, char** argv) {
  try {
    return kiln::tools::run_command_line(argc, argv);
  } catch (const c10::Error& error) {
    return kiln::tools::report_failure(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return kiln::tools::report_failure(error.what());
  }
}
