#include "tools/tensor_files.h"

#include <kiln/error.h>

#include <fstream>
#include <map>
#include <sstream>

#include "serialize/io/atomic_file.h"
#include "serialize/io/file_error.h"
#include "serialize/support/text.h"
#include "serialize/zip/reader.h"
#include "tools/npy.h"
#include "tools/trace_text.h"

namespace kiln::tools {
namespace {

std::vector<GivenTensor> read_npz(std::istream& stream, const std::optional<std::string>& wanted) {
  constexpr std::string_view kSuffix = ".npy";
  const auto source = serialize::open_source(stream);
  const serialize::ZipReader zip(source);
  std::map<std::string, const serialize::ZipEntry*> unread;
  std::vector<std::string> keys;
  for (const auto& [name, entry] : zip.entries()) {
    if (!name.ends_with(kSuffix)) throw Error("it is a zip, but no .npz: it holds " + serialize::in_quotes(name));
    unread[keys.emplace_back(name, 0, name.size() - kSuffix.size())] = &entry;
  }
  const auto take = [&](const std::string& key) { return parse_npy(zip.read(*unread.extract(key).mapped())); };
  if (wanted) {
    if (keys.size() == 1 || unread.contains(*wanted)) return {{wanted, take(keys.size() == 1 ? keys[0] : *wanted)}};
    throw Error("it has no array " + serialize::in_quotes(*wanted) + ". Its arrays are named " + listed(keys));
  }
  // These are the names that `numpy.savez` gives to its positional arguments.
  std::vector<GivenTensor> arrays;
  const auto next_key = [&] { return "arr_" + std::to_string(arrays.size()); };
  while (unread.contains(next_key())) arrays.push_back({std::nullopt, take(next_key())});
  for (const std::string& key : keys) {
    if (unread.contains(key)) arrays.push_back({key, take(key)});
  }
  return arrays;
}

}  // namespace

TensorFile::TensorFile(const std::string& option) : path(option) {
  // A slash before it makes the equals sign part of a path, as in runs/lr=0.1/x.npy.
  const std::size_t mark = option.find_first_of("=/");
  if (mark == std::string::npos || option[mark] == '/') return;
  name = option.substr(0, mark);
  path = option.substr(mark + 1);
}

std::optional<std::vector<std::size_t>> assign_names(const std::vector<std::optional<std::string>>& given,
                                                     const std::vector<std::string>& names) {
  std::vector<std::size_t> positions(given.size());
  std::vector<bool> taken(names.size());
  for (const bool named : {true, false}) {
    for (std::size_t i = 0; i < given.size(); ++i) {
      if (given[i].has_value() != named) continue;
      std::size_t& position = positions[i];
      while (position < names.size() && (taken[position] || (named && names[position] != given[i]))) ++position;
      if (position == names.size()) return std::nullopt;
      taken[position] = true;
    }
  }
  return positions;
}

std::vector<GivenTensor> read_arrays(const TensorFile& file) {
  try {
    if (std::filesystem::is_directory(file.path)) throw Error("it is a folder");
    const std::ifstream stream(file.path, std::ios::binary);
    if (!stream) serialize::fail_with_errno("opening it");
    std::stringstream bytes;
    bytes << stream.rdbuf();
    if (bytes.view().starts_with("PK")) return read_npz(bytes, file.name);
    return {{file.name, parse_npy(bytes.view())}};
  } catch (const Error& error) {
    throw Error("kiln cannot read '" + file.path + "': " + error.what());
  }
}

void write_array(const at::Tensor& tensor, const std::string& path) {
  try {
    serialize::write_atomically(path, [&](const serialize::Sink& sink) { write_npy(tensor, sink); });
  } catch (const Error& error) {
    throw Error("kiln cannot write '" + path + "': " + error.what());
  }
}

}  // namespace kiln::tools
