#include <ATen/core/Formatting.h>
#include <kiln/error.h>

#include <iostream>

#include "runtime/signature.h"
#include "serialize/text.h"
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

}  // namespace

void run(const CallOptions& options, const std::vector<std::string>& outputs) {
  serialize::State state = load_to_run(options);
  const PreparedCall call = call_on_files(state, options);
  runtime::Engine engine(std::move(state), /*has_original=*/false);
  const runtime::Outcome outcome = call(engine);

  const std::vector<std::string> names = runtime::leaf_names(outcome.trace->results);
  if (outputs.empty()) {
    for (std::size_t i = 0; i < names.size(); ++i) print_output(names[i], outcome.outputs[i]);
  }
  const std::vector<TensorFile> files(outputs.begin(), outputs.end());
  const auto positions = assign_files(files, names);
  if (!positions) {
    throw Error("the outputs asked for (" + listed(outputs) + ") are not the model's, which are named " +
                serialize::printable(listed(names)));
  }
  for (std::size_t i = 0; i < files.size(); ++i) write_npy(outcome.outputs[(*positions)[i]], files[i].path);
}

}  // namespace kiln::tools
