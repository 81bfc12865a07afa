#include "serialize/torch_file/writer.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <memory>
#include <string>

#include "compiler/ir/dtype.h"
#include "serialize/pickle/reader.h"
#include "serialize/support/errors.h"
#include "serialize/support/layout.h"
#include "serialize/support/limits.h"
#include "serialize/support/text.h"
#include "serialize/torch_file/storage_class.h"
#include "serialize/zip/writer.h"

namespace kiln::serialize {
namespace {

/// Null where the tensor can be saved.
const char* obstacle_to_saving(const at::Tensor& tensor) {
  if (!tensor.defined()) return "is undefined";
  if (tensor.is_meta()) return "is on the meta device, so it has no data";
  if (tensor.layout() != at::kStrided || tensor.is_nested()) return "is not dense; convert it, as with to_dense()";
  if (!ir::dtype_numbered(static_cast<int>(tensor.scalar_type()))) return "has a quantised or packed dtype";
  if (tensor.key_set().has(c10::DispatchKey::Python) || !tensor.has_storage()) return "is of a tensor subclass";
  const std::int64_t needed = verify_layout({tensor.sizes().vec(), tensor.strides().vec(), tensor.storage_offset()});
  const auto held = static_cast<std::int64_t>(tensor.storage().nbytes() / tensor.itemsize());
  if (needed > held || (held > 0 && tensor.storage().data() == nullptr)) return "has had its storage freed";
  if (tensor.numel() > std::max(held, limits::kExpandedElements)) return "is expanded to more than 2^32 elements";
  return nullptr;
}

/// The tensor itself, where its storage can be written as it is.
at::Tensor plain_on_cpu(const at::Tensor& tensor) {
  if (tensor.is_cpu() && !tensor.is_conj() && !tensor.is_neg()) return tensor;
  const c10::NoGradGuard no_grad;
  return tensor.cpu().resolve_conj().resolve_neg();
}

}  // namespace

void TorchFileWriter::tensor(const at::Tensor& tensor, std::string_view name, bool requires_grad) {
  if (const char* obstacle = obstacle_to_saving(tensor)) throw Error("the tensor " + in_quotes(name) + " " + obstacle);
  const auto identity = reinterpret_cast<std::uintptr_t>(tensor.unsafeGetTensorImpl());
  pickle_.shared(std::to_string(identity), [&] { push_new_tensor(plain_on_cpu(tensor), requires_grad); });
}

void TorchFileWriter::storage(const c10::Storage& storage, std::string_view class_name, std::int64_t length) {
  push_storage(use_of(storage, at::ScalarType::Undefined), "torch", class_name, length);
}

const TorchFileWriter::StorageUse& TorchFileWriter::use_of(const c10::Storage& storage, at::ScalarType dtype) {
  const auto [place, is_new] = uses_.try_emplace(storage.unsafeGetStorageImpl(), StorageUse{storages_.size(), dtype});
  if (is_new) storages_.push_back(storage);
  return place->second;
}

void TorchFileWriter::push_storage(const StorageUse& use, std::string_view module, std::string_view class_name,
                                   std::int64_t length) {
  pickle_.persistent_id([&] {
    pickle_.text("storage");
    pickle_.global(module, class_name);
    pickle_.text(std::to_string(use.key));
    pickle_.text("cpu");
    pickle_.integer(length);
  });
}

void TorchFileWriter::push_new_tensor(const at::Tensor& tensor, bool requires_grad) {
  check_limit(++tensor_count_, limits::kTensors, "tensors");
  check_limit(dimensions_ += tensor.dim(), limits::kAllDimensions, "dimensions in its tensors");
  const c10::Storage& storage = tensor.storage();
  const StorageUse& use = use_of(storage, tensor.scalar_type());

  // `torch.load` gives a storage the class that it first meets it with, so another view of it names its own dtype.
  const at::ScalarType dtype = tensor.scalar_type();
  const bool is_typed = std::ranges::count(kTypesWithStorageClass, dtype) > 0 && dtype == use.first_dtype &&
                        storage.nbytes() % tensor.itemsize() == 0;

  pickle_.call("torch._utils", is_typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3", [&] {
    push_storage(use, is_typed ? "torch" : "torch.storage", is_typed ? storage_class_of(dtype) : "UntypedStorage",
                 static_cast<std::int64_t>(storage.nbytes() / (is_typed ? tensor.itemsize() : 1)));
    pickle_.integer(tensor.storage_offset());
    pickle_.integers(tensor.sizes());
    pickle_.integers(tensor.strides());
    pickle_.boolean(requires_grad);
    pickle_.call("collections", "OrderedDict", [] {});
    if (!is_typed) pickle_.global("torch", ir::name_of(static_cast<ir::DType>(dtype)));
  });
}

Producer TorchFileWriter::finish() && {
  const auto checked = std::make_shared<const pickle::Document>(std::move(pickle_).finish());
  return [checked, storages = std::move(storages_)](const Sink& sink) {
    ZipWriter zip(sink);
    zip.add("archive/data.pkl", checked->bytes());
    zip.add("archive/byteorder", "little");
    for (std::size_t key = 0; key < storages.size(); ++key) {
      // `data`, unlike `mutable_data`, does not tell whoever watches the weights that they changed.
      const std::string_view bytes(static_cast<const char*>(storages[key].data()), storages[key].nbytes());
      zip.add("archive/data/" + std::to_string(key), bytes);
    }
    zip.add("archive/version", "3\n");
    zip.finish();
  };
}

}  // namespace kiln::serialize
