#pragma once

#include <kiln/export.h>

#include <filesystem>
#include <string>
#include <vector>

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace kiln {

struct UnmatchedKeys {
  /// The module's parameters and buffers that the file lacks.
  std::vector<std::string> missing;
  /// The file's tensors that the module lacks.
  std::vector<std::string> unexpected;
};

/// Copies the weights of a Python `torch.save(model.state_dict(), path)` into `module`, converting their dtype, and
/// runs no code from the file. It also reads a safetensors file, a kiln file, and a checkpoint that has the dict under
/// "state_dict", "model_state_dict" or "model". The prefixes that `torch.compile` and `DistributedDataParallel` leave
/// are understood.
///
/// Throws `kiln::Error`, and changes nothing, where a shape differs or, if `strict`, a key is unmatched.
KILN_API UnmatchedKeys load_state_dict(torch::nn::Module& module, const std::filesystem::path& path,
                                       bool strict = true);

}  // namespace kiln
