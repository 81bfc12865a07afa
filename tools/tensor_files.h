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

/// An array from an `--input` file.
struct GivenTensor {
  std::optional<std::string> name;
  at::Tensor tensor;
};

/// For each of `given`, a position in `names`: that of its name, or else the first that is not taken. Nothing where a
/// name is unknown or repeated, or too many are given.
std::optional<std::vector<std::size_t>> assign_names(const std::vector<std::optional<std::string>>& given,
                                                     const std::vector<std::string>& names);

/// The array of a .npy file, or those of an .npz under their keys. With a name, an .npz gives that one or its only one.
std::vector<GivenTensor> read_arrays(const TensorFile& file);
/// As a .npy file.
void write_array(const at::Tensor& tensor, const std::string& path);

}  // namespace kiln::tools
