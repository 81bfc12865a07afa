#include <kiln/state_dict.h>

#include <fstream>

#include "tests/serialize/samples.h"
#include "tests/support/scratch_folder.h"

namespace kiln::serialize {
namespace {

/// A module with a parameter of two zeros under each dotted name.
std::shared_ptr<torch::nn::Module> module_with(const std::vector<std::string>& names) {
  auto root = std::make_shared<torch::nn::Module>("Net");
  for (std::string name : names) {
    auto owner = root;
    for (std::size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.')) {
      const std::string child = name.substr(0, dot);
      if (!owner->named_children().contains(child))
        owner->register_module(child, std::make_shared<torch::nn::Module>());
      owner = owner->named_children()[child];
      name.erase(0, dot + 1);
    }
    owner->register_parameter(name, torch::zeros({2}));
  }
  return root;
}

class StateDict : public ::testing::Test {
 protected:
  /// The tensor under the nth key is filled with n + 1.
  std::filesystem::path file_with(const std::vector<std::string>& keys) {
    NamedTensors tensors;
    for (const std::string& key : keys) {
      tensors.emplace_back(key, torch::full({2}, static_cast<double>(tensors.size() + 1), torch::kFloat64));
    }
    save(state_of(tensors), folder_ / "weights.pt");
    return folder_ / "weights.pt";
  }

  static float first(const torch::nn::Module& module, const std::string& name) {
    return module.named_parameters()[name][0].item<float>();
  }

 private:
  testing::ScratchFolder folder_;
};

TEST_F(StateDict, APythonFileGivesACppModulePythonsOutputs) {
  const std::filesystem::path files = KILN_KEPT_FILES;
  const NamedTensors example = load_state_dict(files / "python_state_dict_example.pt");
  for (const char* name : {"python_state_dict.pt", "python_checkpoint.pt"}) {
    torch::nn::Sequential net(torch::nn::Linear(3, 4), torch::nn::BatchNorm1d(4));
    kiln::load_state_dict(*net, files / name);
    net->eval();
    EXPECT_TRUE(net->forward(example.at(0).second).allclose(example.at(1).second, 1e-5, 1e-6)) << name;
    EXPECT_EQ(net->named_buffers()["1.num_batches_tracked"].item<int>(), 1);
  }
}

std::filesystem::path safetensors_file(const std::filesystem::path& path, const std::string& header,
                                       const std::vector<float>& values) {
  const std::uint64_t length = header.size();
  std::ofstream(path, std::ios::binary)
      .write(reinterpret_cast<const char*>(&length), sizeof length)
      .write(header.data(), std::ssize(header))
      .write(reinterpret_cast<const char*>(values.data()), std::ssize(values) * 4);
  return path;
}

TEST_F(StateDict, ASafetensorsFileLoadsThoughItHoldsATiedWeightOnce) {
  const testing::ScratchFolder folder;
  const auto module = module_with({"a", "child.b"});
  module->register_parameter("tied", module->named_parameters()["a"]);
  const std::string header = R"({"__metadata__": {"format": "pt"},
      "child.b": {"dtype": "F32", "shape": [2], "data_offsets": [8, 16]},
      "a": {"dtype": "BF16", "shape": [2], "data_offsets": [2, 6]}}  )";
  kiln::load_state_dict(*module, safetensors_file(folder / "model.safetensors", header, {1.5, 0, 3, 4}));
  EXPECT_EQ(first(*module, "tied"), 1.5);
  EXPECT_EQ(first(*module, "child.b"), 3);
}

TEST_F(StateDict, ADamagedSafetensorsFileIsRefused) {
  const testing::ScratchFolder folder;
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"({"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]}})", "lacks the bytes of 'a'"},
      {R"({"a": {"dtype": "F32", "shape": [-2, -1], "data_offsets": [0, 8]}})", "does not fit its bytes"},
      {R"({"a": {"dtype": "F32", "shape": [2.5], "data_offsets": [0, 8]}})", "does not fit its bytes"},
      {R"({"a": {"dtype": "F32", "shape": [0, 4294967296, 4294967296], "data_offsets": [0, 0]}})",
       "does not fit its bytes"},
      {R"({"a": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}})", "unknown dtype 'F4'"},
      {R"({"a": {"dtype": "F32"}})", "does not describe tensors"},
      {R"({"a": )", "is not JSON"},
  };
  for (const auto& [header, complaint] : cases) {
    const auto path = safetensors_file(folder / "model.safetensors", header, {1, 2});
    EXPECT_TRUE(fails_saying<FormatError>(complaint, [&] { load_state_dict(path); }));
  }
}

TEST_F(StateDict, PrefixesOfTorchCompileAndDdpAreUnderstood) {
  const auto module = module_with({"a", "child.b"});
  kiln::load_state_dict(*module, file_with({"_orig_mod.module.a", "_orig_mod.module.child._orig_mod.b"}));
  EXPECT_EQ(first(*module, "a"), 1);
  EXPECT_EQ(first(*module, "child.b"), 2);
}

TEST_F(StateDict, AChildNamedModuleKeepsItsName) {
  for (const std::string prefix : {"", "module."}) {
    const auto module = module_with({"w", "module.w"});
    kiln::load_state_dict(*module, file_with({prefix + "w", prefix + "module.w"}));
    EXPECT_EQ(first(*module, "w"), 1);
    EXPECT_EQ(first(*module, "module.w"), 2);
  }
}

TEST_F(StateDict, UnmatchedKeysAreListedAndNothingChanges) {
  const auto module = module_with({"a", "b", "c"});
  EXPECT_TRUE(fails_saying<Error>("missing from the file: 'b', 'c'\n  not in the module: 'z'",
                                  [&] { kiln::load_state_dict(*module, file_with({"a", "z"})); }));
  EXPECT_EQ(first(*module, "a"), 0);
}

TEST_F(StateDict, WithoutStrictWhatMatchesIsLoaded) {
  const auto module = module_with({"a", "b"});
  const UnmatchedKeys keys = kiln::load_state_dict(*module, file_with({"a", "z"}), /*strict=*/false);
  EXPECT_EQ(keys.missing, std::vector<std::string>{"b"});
  EXPECT_EQ(keys.unexpected, std::vector<std::string>{"z"});
  EXPECT_EQ(first(*module, "a"), 1);
}

TEST_F(StateDict, AnotherShapeIsAnErrorEvenWhereItWouldBroadcast) {
  const auto module = module_with({});
  module->register_parameter("a", torch::zeros({3, 2}));
  EXPECT_TRUE(fails_saying<Error>("'a' is [2] in the file, but [3, 2] in the module",
                                  [&] { kiln::load_state_dict(*module, file_with({"a"}), /*strict=*/false); }));
}

}  // namespace
}  // namespace kiln::serialize
