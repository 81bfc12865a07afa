#include "tools/tensor_files.h"

#include <ATen/ops/empty.h>
#include <kiln/error.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <sstream>

#include "serialize/io/atomic_file.h"
#include "serialize/io/descriptor.h"
#include "tools/npy.h"

namespace kiln::tools {
namespace {

at::Tensor tensor_of(NpyArray array) {
  if (array.column_major) std::ranges::reverse(array.sizes);
  at::Tensor tensor = at::empty(array.sizes, static_cast<at::ScalarType>(array.dtype));
  array.data.copy(static_cast<char*>(tensor.data_ptr()), array.data.size());
  if (!array.column_major) return tensor;
  ir::Shape reversed;
  for (std::int64_t dimension = tensor.dim(); dimension-- > 0;) reversed.push_back(dimension);
  return tensor.permute(reversed).contiguous();
}

}  // namespace

TensorFile::TensorFile(const std::string& option) : path(option) {
  // A slash before it makes the equals sign part of a path, as in runs/lr=0.1/x.npy.
  const std::size_t mark = option.find_first_of("=/");
  if (mark == std::string::npos || option[mark] == '/') return;
  name = option.substr(0, mark);
  path = option.substr(mark + 1);
}

std::optional<std::vector<std::size_t>> assign_files(const std::vector<TensorFile>& files,
                                                     const std::vector<std::string>& names) {
  std::vector<std::size_t> positions(files.size());
  std::vector<bool> taken(names.size());
  for (const bool named : {true, false}) {
    for (std::size_t file = 0; file < files.size(); ++file) {
      if (files[file].name.has_value() != named) continue;
      std::size_t& position = positions[file];
      while (position < names.size() && (taken[position] || (named && names[position] != files[file].name))) ++position;
      if (position == names.size()) return std::nullopt;
      taken[position] = true;
    }
  }
  return positions;
}

at::Tensor read_npy(const std::string& path) {
  try {
    if (std::filesystem::is_directory(path)) throw Error("it is a folder");
    const std::ifstream file(path, std::ios::binary);
    if (!file) serialize::fail_with_errno("opening it");
    std::ostringstream bytes;
    bytes << file.rdbuf();
    return tensor_of(parse_npy(bytes.view()));
  } catch (const Error& error) {
    throw Error("kiln cannot read '" + path + "': " + error.what());
  }
}

void write_npy(const at::Tensor& tensor, const std::string& path) {
  at::ScalarType dtype = tensor.scalar_type();
  if (!numpy_has(static_cast<ir::DType>(dtype))) dtype = tensor.is_complex() ? at::kComplexFloat : at::kFloat;
  const at::Tensor plain = tensor.to(dtype).resolve_conj().resolve_neg().contiguous();
  try {
    serialize::write_atomically(path, plain.nbytes(), [&](const serialize::Sink& sink) {
      sink(npy_header(static_cast<ir::DType>(dtype), plain.sizes().vec()));
      sink({static_cast<const char*>(plain.const_data_ptr()), plain.nbytes()});
    });
  } catch (const Error& error) {
    throw Error("kiln cannot write '" + path + "': " + error.what());
  }
}

}  // namespace kiln::tools
