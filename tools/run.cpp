#include <ATen/core/Formatting.h>
#include <kiln/error.h>

#include <algorithm>
#include <filesystem>
#include <iostream>

#include "runtime/sizes/describe.h"
#include "serialize/support/text.h"
#include "tools/commands.h"
#include "tools/saved_model.h"
#include "tools/tensor_files.h"
#include "tools/trace_text.h"

namespace kiln::tools {
namespace {

void print_output(const std::string& name, const at::Tensor& tensor) {
  constexpr std::int64_t kMostToPrint = 1000;
  std::cout << serialize::printable(name) << ": " << describe_tensor(tensor) << '\n';
  if (tensor.numel() <= kMostToPrint && !tensor.is_complex()) {
    std::cout << tensor << '\n';
  } else {
    std::cout << "  Write its values to a file with --output.\n";
  }
}

/// By any path or link, and whether or not the file exists yet. A pipe or a device has no contents to lose.
bool is_same_file(const std::filesystem::path& first, const std::filesystem::path& second) {
  namespace fs = std::filesystem;
  std::error_code absent;
  if (fs::exists(first, absent)) return fs::is_regular_file(first, absent) && fs::equivalent(first, second, absent);
  const auto resolved = [&](const fs::path& path) { return fs::weakly_canonical(fs::absolute(path, absent), absent); };
  return !resolved(first).empty() && resolved(first) == resolved(second);
}

void refuse_to_overwrite(const CallOptions& options, const std::vector<TensorFile>& outputs) {
  std::vector<std::pair<std::string, std::string>> taken = {{"the model", options.file}};
  for (const std::string& input : options.inputs) taken.emplace_back("the input", TensorFile(input).path);
  for (const TensorFile& output : outputs) {
    for (const auto& [role, path] : taken) {
      if (!is_same_file(output.path, path)) continue;
      throw Error("the output '" + output.path + "' would overwrite " + role + " '" + path + "'. Name another file");
    }
    taken.emplace_back("the output", output.path);
  }
}

}  // namespace

void run(const CallOptions& options, const std::vector<std::string>& outputs) {
  const std::vector<TensorFile> files(outputs.begin(), outputs.end());
  refuse_to_overwrite(options, files);
  const serialize::State state = load_to_run(options);
  const PreparedCall call = call_on_files(state, options);
  runtime::Engine engine(runtime::contents_of(state, call.trace->method), /*has_original=*/false);
  const runtime::Outcome outcome = call(engine);

  const std::vector<std::string> names = runtime::leaf_names(outcome.trace->results);
  if (outputs.empty()) {
    for (std::size_t i = 0; i < names.size(); ++i) print_output(names[i], outcome.outputs[i]);
  }
  std::vector<std::optional<std::string>> wanted(files.size());
  std::ranges::transform(files, wanted.begin(), &TensorFile::name);
  const auto positions = assign_names(wanted, names);
  if (!positions) {
    throw Error("the outputs asked for (" + listed(outputs) + ") are not the model's, which are named " +
                serialize::printable(listed(names)));
  }
  for (std::size_t i = 0; i < files.size(); ++i) write_array(outcome.outputs[(*positions)[i]], files[i].path);
}

}  // namespace kiln::tools
