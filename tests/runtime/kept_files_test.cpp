// Files from other releases and other machines. NAME.npz holds the inputs and eager's outputs for the files NAME_*.pt.

#include <cstdlib>
#include <filesystem>

#include "platform/cpu.h"
#include "serialize/zip/reader.h"
#include "tests/runtime/support.h"
#include "tests/support/scratch_folder.h"
#include "tools/npy.h"

namespace kiln::testing {
namespace {

using KeptFiles = WrapperTest;
using Arrays = std::map<std::string, Tensor>;

/// Those whose names begin with `prefix`, by the rest of their names.
Arrays kept_arrays(const std::string& model, const std::string& prefix) {
  const serialize::Source source = serialize::open_source(KILN_KEPT_FILES "/" + model + ".npz");
  const serialize::ZipReader zip(source);
  Arrays arrays;
  for (const auto& [name, entry] : zip.entries()) {
    if (name.starts_with(prefix))
      arrays[std::filesystem::path(name.substr(prefix.size())).stem()] = tools::parse_npy(zip.read(entry));
  }
  return arrays;
}

TEST_F(KeptFiles, OfFormat1GiveTheirOutputs) {
  int count = 0;
  for (const auto& file : std::filesystem::directory_iterator(KILN_KEPT_FILES "/format1")) {
    const std::string name = file.path().filename();
    // These outputs, like those of the pickles, need the Python code in the files.
    const bool needs_python = name.starts_with("holder") || name.starts_with("patched") || name.starts_with("parts");
    if (!name.ends_with("_save.pt") || needs_python) continue;
    SCOPED_TRACE(name);
    const std::string model = "format1/" + name.substr(0, name.rfind('_', name.rfind('_') - 1));
    Compiled loaded = load(file.path());
    const Arrays outputs = loaded->call("forward", kept_arrays(model, "in."));
    for (const auto& [output, expected] : kept_arrays(model, "out.")) EXPECT_TRUE(agree(outputs.at(output), expected));
    EXPECT_TRUE(ran_compiled(loaded, 1));
    ++count;
  }
  EXPECT_EQ(count, 13);
}

TEST_F(KeptFiles, WithStateGiveTheirOutputs) {
  Compiled loaded = load(KILN_KEPT_FILES "/format2/stream_kiln_save.pt");
  const Arrays arrays = kept_arrays("format2/stream", "");
  for (std::int64_t i = 0; i < arrays.at("in.x").size(0); ++i) {
    const Tensor code = loaded->call("step", {{"x", arrays.at("in.x")[i]}}).at("0");
    EXPECT_TRUE(agree(loaded->call("decode", {{"code", code}}).at("y"), arrays.at("out.y")[i]));
  }
  EXPECT_GT(explain(loaded).compiled_calls, 0);
  EXPECT_EQ(explain(loaded).fallback_calls, 0);
}

TEST_F(KeptFiles, ThatAreCompactGiveTheirOutputs) {
  const Arrays arrays = kept_arrays("format2/compact", "");
  for (const std::string precision : {"bfloat16", "int8", "int4"}) {
    SCOPED_TRACE(precision);
    const std::string path = KILN_KEPT_FILES "/format2/compact_" + precision + "_kiln_save.pt";
    EXPECT_TRUE(agree(load(path, {.compile_on_call = false})(arrays.at("ids")), arrays.at(precision)));
    // A plan rounds the rows too.
    Compiled loaded = load(path);
    EXPECT_TRUE(loaded(arrays.at("ids")).allclose(arrays.at(precision), 0, 0.02));
    EXPECT_TRUE(ran_compiled(loaded, 1));
    EXPECT_TRUE(explain(loaded).aten_ops.empty());
  }
}

struct MixedImpl : torch::nn::Module {
  Tensor forward(const Tensor& images) {
    const Tensor pixels = torch::relu(second(norm(first(images)))).flatten(2).transpose(1, 2);
    const Tensor heads = pixels.unflatten(2, {2, 16}).transpose(1, 2);
    const Tensor mixed = at::scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2);
    return head(std::get<0>(lstm(mixed)).select(1, -1));
  }

  torch::nn::Conv2d first = register_module("first", torch::nn::Conv2d(3, 32, 3));
  torch::nn::BatchNorm2d norm = register_module("norm", torch::nn::BatchNorm2d(32));
  torch::nn::Conv2d second = register_module("second", torch::nn::Conv2d(32, 32, 3));
  torch::nn::LSTM lstm = register_module("lstm", torch::nn::LSTM(torch::nn::LSTMOptions(32, 64).batch_first(true)));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(64, 16));
};
TORCH_MODULE(Mixed);

void save_with_example(const std::filesystem::path& stem, Precision precision) {
  Mixed model = in_eval_mode(Mixed());
  Compiled fast = compile_pure(model, {.precision = precision});
  fast->declare_dynamic_batch({torch::randn({2, 3, 12, 12})}, {.max = 4});
  save(fast, stem.string() + ".pt", {.compact = precision != Precision::Full});
  const Tensor x = torch::randn({3, 3, 12, 12});
  torch::save(Tensors{x, model(x)}, stem.string() + ".example");
}

// `./dev test --arm` gives the machines one folder, in which each finds the files of those before it.
TEST_F(KeptFiles, OfEveryMachineRunOnThisOne) {
  const ScratchFolder scratch;
  const char* shared = std::getenv("KILN_TEST_EXCHANGE");
  const std::filesystem::path folder = shared != nullptr ? shared : scratch.path();
  const std::string machine = platform::kIsArm ? "arm" : "x86";
  save_with_example(folder / (machine + "_float32"), Precision::Full);
  save_with_example(folder / (machine + "_int8"), Precision::Int8);

  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    if (file.path().extension() != ".pt") continue;
    std::cout << "Running " << file.path().filename() << '\n';
    Tensors example;
    torch::load(example, std::filesystem::path(file.path()).replace_extension(".example"));
    Compiled loaded = load(file.path());
    const Tensor result = loaded(example[0]);
    EXPECT_TRUE(file.path().stem().string().ends_with("int8") ? result.allclose(example[1], 0, 0.01)
                                                              : agree(result, example[1]));
    EXPECT_TRUE(ran_compiled(loaded, 1));
  }
}

}  // namespace
}  // namespace kiln::testing
