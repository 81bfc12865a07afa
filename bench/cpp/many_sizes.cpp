// Runs a saved model on the calls that many_sizes.py wrote, and prints what that took as JSON.

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <kiln/kiln.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <chrono>
#include <exception>
#include <fstream>
#include <iostream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

struct KnownCall {
  std::vector<at::Tensor> inputs;
  at::Tensor expected;
};

/// The file is a tuple with a tuple for each call: its inputs, then eager's output.
std::vector<KnownCall> read_calls(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  const c10::IValue all = torch::jit::pickle_load(std::vector<char>(std::istreambuf_iterator<char>(file), {}));
  std::vector<KnownCall> calls;
  for (const c10::IValue& tensors : all.toTupleRef().elements()) {
    KnownCall& call = calls.emplace_back();
    for (const c10::IValue& tensor : tensors.toTupleRef().elements()) call.inputs.push_back(tensor.toTensor());
    call.expected = call.inputs.back();
    call.inputs.pop_back();
  }
  return calls;
}

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw std::runtime_error("usage: many_sizes MODEL CALLS THREADS");
  at::set_num_threads(std::stoi(argv[3]));
  const c10::NoGradGuard no_grad;
  const std::vector<KnownCall> calls = read_calls(argv[2]);

  std::vector<at::Tensor> outputs;
  outputs.reserve(calls.size());
  const auto start = std::chrono::steady_clock::now();
  kiln::Compiled model = kiln::load(argv[1]);
  for (const KnownCall& call : calls) outputs.push_back(model->run(call.inputs).at(0));
  const double total = seconds_since(start);
  const auto again = std::chrono::steady_clock::now();
  for (const KnownCall& call : calls) model->run(call.inputs);
  const double warm = seconds_since(again);

  at::Tensor error = calls.at(0).expected.new_zeros({});
  for (std::size_t i = 0; i < calls.size(); ++i) {
    error = error.maximum((outputs[i] - calls[i].expected).abs().max() / calls[i].expected.abs().max());
  }
  const kiln::Report report = kiln::explain(model);
  std::cout << R"({"total": )" << total << R"(, "warm": )" << warm << R"(, "error": )"
            << error.nan_to_num(1e30).item<double>() << R"(, "plans": )" << report.compilations
            << R"(, "fallback_calls": )" << report.fallback_calls << "}\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << "many_sizes: " << error.what() << '\n';
  return 1;
}
