#pragma once

#include <ATen/core/TensorBody.h>

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace kiln::tools {

/// An `--input` or `--output`: "NAME=PATH", or a path alone.
struct TensorFile {
  explicit TensorFile(const std::string& option);
  std::optional<std::string> name;
  std::string path;
};

/// For each file, the position of its tensor in `names`: the one that it names, or else the first that is not taken.
/// Nothing where a name is unknown or repeated, or there are too many files.
std::optional<std::vector<std::size_t>> assign_files(const std::vector<TensorFile>& files,
                                                     const std::vector<std::string>& names);

at::Tensor read_npy(const std::string& path);
/// A dtype that NumPy lacks is widened to float32 or complex64.
void write_npy(const at::Tensor& tensor, const std::string& path);

}  // namespace kiln::tools
