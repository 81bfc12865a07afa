#pragma once

#include <ATen/core/TensorBody.h>

#include <cstddef>
#include <map>
#include <string_view>
#include <vector>

#include "serialize/io/atomic_file.h"
#include "serialize/pickle/writer.h"

namespace kiln::serialize {

/// Writes what `torch.save` does: a zip of one pickle and the storages that its tensors refer to.
class TorchFileWriter {
 public:
  /// For all but tensors. Push exactly one value, the root.
  pickle::Writer& pickle() { return pickle_; }

  /// Pushes a tensor, which must outlive the writer. One pushed again is the same object, as it was the first time,
  /// and tensors that share a storage still do. Throws `kiln::Error`, naming it, for one that is not plain dense data.
  void tensor(const at::Tensor& tensor, std::string_view name, bool requires_grad);

  /// Pushes a storage that no earlier tensor has used, as one of `torch`'s classes, such as `QInt8Storage`.
  void storage(const c10::Storage& storage, std::string_view class_name, std::int64_t length);

  /// Ends the pickle, and gives what writes the file. Throws `FormatError` for a pickle that the reader would refuse.
  Producer finish() &&;

 private:
  struct StorageUse {
    std::size_t key = 0;
    at::ScalarType first_dtype = at::kByte;
  };

  const StorageUse& use_of(const c10::Storage& storage, at::ScalarType dtype);
  void push_storage(const StorageUse& use, std::string_view module, std::string_view class_name, std::int64_t length);
  void push_new_tensor(const at::Tensor& tensor, bool requires_grad);

  pickle::Writer pickle_;
  std::size_t tensor_count_ = 0;
  std::size_t dimensions_ = 0;
  std::vector<c10::Storage> storages_;
  std::map<const c10::StorageImpl*, StorageUse> uses_;
};

}  // namespace kiln::serialize
