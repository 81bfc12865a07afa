#include "serialize/torch_file/foreign.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "serialize/safetensors.h"
#include "serialize/support/text.h"
#include "serialize/torch_file/reader.h"

namespace kiln::serialize {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kStartFromModel =
    ". Compile the PyTorch model itself with kiln, call it once, and save that with kiln's save";
constexpr std::string_view kStartFromWeights =
    ": weights, but no program. Build the model, load these weights into it, compile it, call it once, and save that "
    "with kiln's save";
constexpr std::string_view kCheckName = ". Check that it is the file that kiln saved, and that it was copied whole";

std::string it_is(std::string_view what, std::string_view advice) {
  return "it is " + std::string(what) + std::string(advice);
}

struct Magic {
  std::string_view start;
  std::string_view what;
  std::string_view advice;
};

constexpr std::string_view kUnpackFirst = ". Unpack it first";
constexpr std::array<Magic, 9> kMagics = {{
    {"version https://git-lfs", "a Git LFS pointer, not the file that it stands for", ". Run `git lfs pull`"},
    {"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46", "in the format that torch.save wrote before PyTorch 1.6",
     ". Load it with torch.load and save it again"},
    {"\x80", "a plain pickle, which can run code",
     ". If you trust it, read it with pickle.load; write files for kiln to load with kiln's save"},
    {"\x93NUMPY", "a NumPy array, not a model", ". Name the file that kiln saved"},
    {"GGUF", "a GGUF model", kStartFromModel},
    {"\x89HDF", "an HDF5 file", kStartFromModel},
    {"\x1f\x8b", "compressed with gzip", kUnpackFirst},
    {"\x28\xb5\x2f\xfd", "compressed with zstd", kUnpackFirst},
    {"\xfd\x37zXZ", "compressed with xz", kUnpackFirst},
}};

/// A protobuf that opens with a small `ir_version`, and goes on with another field of ONNX's ModelProto.
bool is_onnx(std::string_view start) {
  return start.size() > 2 && start[0] == 0x08 && start[1] > 0 && start[1] < 0x20 &&
         "\x12\x1a\x22\x28\x32\x3a\x42"sv.find(start[2]) != std::string_view::npos;
}

bool is_web_page(std::string_view start) {
  std::string lower(start);
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return std::ranges::any_of(std::array{"<!doctype html", "<html", "<head", "<body", "<title", "<h1", "<?xml"},
                             [&](const char* tag) { return lower.find(tag) != std::string::npos; });
}

bool holds_only_tensors(const pickle::Object& dict) {
  if (dict.kind() != pickle::Object::Kind::Dict || dict.items().empty()) return false;
  for (std::size_t i = 1; i < dict.items().size(); i += 2) {
    if (!TorchFileReader::is_tensor(*dict.items()[i])) return false;
  }
  return true;
}

}  // namespace

std::string describe_foreign_bytes(std::string_view start) {
  if (start.empty()) return "it is empty. Save, copy or download it again";
  // Before the magic numbers: its first bytes are a length, which can look like any of them.
  if (is_safetensors(start)) return it_is("a safetensors file", kStartFromWeights);
  for (const Magic& magic : kMagics) {
    if (start.starts_with(magic.start)) return it_is(magic.what, magic.advice);
  }
  if (is_onnx(start)) return it_is("an ONNX model", kStartFromModel);
  if (is_web_page(start)) {
    return it_is("an HTML or XML page, such as a server's error page", ". Check the address and download it again");
  }
  if (start.starts_with("{")) {
    return "it is JSON, such as a model's configuration or a server's error, and begins with " +
           in_quotes(start.substr(0, 60)) + std::string(kCheckName);
  }
  return "it is not a kiln file: those are zips, and this begins with " + in_quotes(start.substr(0, 24)) +
         std::string(kCheckName);
}

std::string describe_foreign_zip(const ZipReader::Entries& entries) {
  const auto has_entry = [&](std::string_view ending) {
    return std::ranges::any_of(entries, [&](const auto& entry) { return entry.first.ends_with(ending); });
  };
  if (has_entry("archive_format") || has_entry("serialized_exported_program.json")) {
    return it_is(
        "a .pt2 archive from torch.export or AOTInductor",
        ". Save kiln.compile(torch.export.load(path)) with kiln.save; for AOTInductor's, compile the model itself");
  }
  if (has_entry(".npy")) return it_is("a NumPy .npz archive, not a model", ". Name the file that kiln saved");
  return it_is("a zip with no data.pkl in it", ". If it holds the file that kiln saved, unpack it first");
}

std::string describe_foreign_pickle(const pickle::Object& root) {
  if (root.find("pytorch-lightning_version") != nullptr) return it_is("a Lightning checkpoint", kStartFromWeights);
  if (holds_only_tensors(root)) return it_is("a plain state dict", kStartFromWeights);
  if (root.find("state_dict") != nullptr || root.find("model_state_dict") != nullptr) {
    return it_is("a training checkpoint", kStartFromWeights);
  }
  if (TorchFileReader::is_tensor(root)) return it_is("a single tensor, not a model", ". Read it with torch.load");
  return it_is("a torch.save file of " + root.description() + ", not of a compiled model",
               ". Read it with torch.load, and save the compiled model by itself for kiln to load");
}

std::string describe_foreign_archive() {
  return it_is("a TorchScript archive (from torch.jit.save or torch::save) of a module that is not a compiled one",
               ". Load it with PyTorch, compile that with kiln, call it once, and save it with kiln's save");
}

}  // namespace kiln::serialize
