#pragma once

#include <kiln/options.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

/// The subcommands of `kiln`. Each prints to standard output, and throws where it fails.
namespace kiln::tools {

struct InspectOptions {
  enum class Form : std::uint8_t { Summary, Json, Text, Graphviz };
  std::string file;
  Form form = Form::Summary;
  std::optional<std::size_t> trace;
};

/// Which call of a saved model to make.
struct CallOptions {
  std::string file;
  /// Each is "NAME=PATH", or a path alone for the next input in order.
  std::vector<std::string> inputs;
  std::optional<std::size_t> trace;
  std::vector<std::string> allowed_ops;
  /// 0 leaves it to LibTorch.
  int threads = 0;
  bool map = false;
  std::optional<Precision> precision;
  std::vector<std::string> full_precision;
};

void inspect(const InspectOptions& options);
/// `outputs` are spelt as `CallOptions::inputs` are.
void run(const CallOptions& options, const std::vector<std::string>& outputs);
void bench(const CallOptions& options, double seconds, bool as_json);

}  // namespace kiln::tools
