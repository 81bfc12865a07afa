#pragma once

#include <ATen/core/TensorBody.h>

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "serialize/io/mapped_storage.h"
#include "serialize/io/source.h"
#include "serialize/pickle/reader.h"
#include "serialize/zip/reader.h"

namespace kiln::serialize {

/// Reads what `torch.save` or `torch::save` wrote, and runs no code from it. Every fault in it is a `FormatError`.
class TorchFileReader {
 public:
  /// Parses the zip's directory and its pickle. `source` must outlive the reader.
  explicit TorchFileReader(const Source& source);

  [[nodiscard]] const pickle::Object& root() const { return document_->root(); }
  /// Whether this is a TorchScript archive, which is what `torch::save` writes.
  [[nodiscard]] bool is_archive() const { return find_entry("constants.pkl") != nullptr; }

  [[nodiscard]] static bool is_tensor(const pickle::Object& object);
  /// The CPU tensor that `object` describes, checked against its storage. It has no data until `read_storages`, so
  /// that the whole structure of a file can be checked before anything is allocated for it.
  at::Tensor tensor(const pickle::Object& object);
  /// Frees the pickle. Only `read_storages` may follow.
  void forget_pickle();
  /// Only what is stored plainly and aligned can be mapped. The rest is read into memory.
  void read_storages(Backing backing);

 private:
  [[nodiscard]] const ZipEntry* find_entry(std::string_view name) const;
  [[nodiscard]] std::string read_pickle() const;
  at::Tensor rebuild(const pickle::Object& function, const pickle::Object& arguments, int depth);
  at::Tensor rebuild_view(pickle::Object::Items arguments, bool names_dtype);
  const c10::Storage& storage(std::string_view key, std::int64_t bytes);

  const Source* source_;
  ZipReader zip_;
  /// The folder in the zip that holds everything, with its slash.
  std::string folder_;
  std::optional<pickle::Document> document_;
  std::size_t dimensions_ = 0;
  std::map<const pickle::Object*, at::Tensor> tensors_;
  /// By their entry's place in the file, so that it is read from front to back.
  std::map<std::pair<std::uint64_t, const ZipEntry*>, c10::Storage> storages_;
};

}  // namespace kiln::serialize
