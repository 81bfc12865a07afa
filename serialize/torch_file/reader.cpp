#include "serialize/torch_file/reader.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <optional>

#include "compiler/ir/dtype.h"
#include "platform/system.h"
#include "serialize/support/errors.h"
#include "serialize/support/layout.h"
#include "serialize/support/limits.h"
#include "serialize/support/text.h"
#include "serialize/torch_file/foreign.h"
#include "serialize/torch_file/storage_class.h"
#include "serialize/zip/records.h"

namespace kiln::serialize {
namespace {

using pickle::Object;

constexpr std::string_view kPickleName = "data.pkl";

ZipReader open_zip(const Source& source) {
  const std::string start = source.read(0, std::min<std::uint64_t>(source.size(), 512));
  if (!start.starts_with("PK")) throw FormatError(describe_foreign_bytes(start));
  return ZipReader(source);
}

/// The outermost folder with a pickle in it. Zipping an unzipped file again may add a level or take one away.
std::string find_folder(const ZipReader& zip) {
  std::optional<std::string> folder;
  for (const auto& [name, entry] : zip.entries()) {
    if (name != kPickleName && !name.ends_with("/" + std::string(kPickleName))) continue;
    const std::size_t length = name.size() - kPickleName.size();
    if (!folder || length < folder->size()) folder = name.substr(0, length);
  }
  if (!folder) throw FormatError(describe_foreign_zip(zip.entries()));
  return *folder;
}

ir::DType storage_dtype(const Object& storage_class) {
  if (storage_class.is_global("torch.storage", "UntypedStorage")) return ir::DType::UInt8;
  for (const at::ScalarType dtype : kTypesWithStorageClass) {
    if (storage_class.is_global("torch", storage_class_of(dtype))) return static_cast<ir::DType>(dtype);
  }
  throw FormatError("a tensor's storage is of a type that kiln does not read: " + storage_class.description());
}

ir::DType named_dtype(const Object& name) {
  const auto dtype = name.kind() == Object::Kind::Global ? ir::dtype_named(name.items()[1]->text()) : std::nullopt;
  if (!dtype) throw FormatError("a tensor has a dtype that kiln does not read: " + name.description());
  return *dtype;
}

ir::Shape read_shape(const Object& object, const char* what) {
  const Object::Items items = object.as_sequence(what);
  check_limit(items.size(), limits::kRank, "dimensions in a tensor");
  ir::Shape shape;
  for (const Object* item : items) shape.push_back(item->as_integer(what));
  return shape;
}

bool is_set(const Object* flag) { return flag != nullptr && flag->kind() == Object::Kind::Bool && flag->number() != 0; }

void require_grad_if(const Object* flag, const at::Tensor& tensor) {
  if (!is_set(flag)) return;
  if (!tensor.is_floating_point() && !tensor.is_complex()) fail_damaged("a tensor of integers is to have gradients");
  tensor.set_requires_grad(true);
}

void apply_lazy_flags(const Object& flags, const at::Tensor& tensor) {
  if (flags.items().size() > 4) flags.fail_expecting("a tensor's flags", "at most 'conj' and 'neg'");
  if (is_set(flags.find("conj")) && tensor.is_complex()) tensor._set_conj(true);
  if (is_set(flags.find("neg"))) tensor._set_neg(true);
}

/// For memory that is about to be filled whole, so that none is wasted. It spares most page faults.
void prefer_huge_pages(void* start, std::size_t size) {
  constexpr std::size_t kPageBytes = std::size_t{2} << 20;
  if (std::align(kPageBytes, kPageBytes, start, size) == nullptr) return;
  platform::prefer_huge_pages(start, size - (size % kPageBytes));
}

}  // namespace

TorchFileReader::TorchFileReader(const Source& source)
    : source_(&source), zip_(open_zip(source)), folder_(find_folder(zip_)), document_(std::in_place, read_pickle()) {}

const ZipEntry* TorchFileReader::find_entry(std::string_view name) const {
  const auto found = zip_.entries().find(folder_ + std::string(name));
  return found == zip_.entries().end() ? nullptr : &found->second;
}

std::string TorchFileReader::read_pickle() const {
  const ZipEntry* byte_order = find_entry("byteorder");
  if (byte_order != nullptr && (byte_order->size > 16 || zip_.read(*byte_order) != "little")) {
    throw FormatError("its tensors are not little-endian. Load it with torch.load and save it again");
  }
  const ZipEntry& entry = zip_.entries().at(folder_ + std::string(kPickleName));
  check_limit(entry.size, limits::kPickleBytes, "bytes of pickle");
  if (entry.size > limits::kProgramBytes + (limits::kPickleInflationRatio * entry.stored_size)) {
    throw FormatError("its pickle would grow to " + std::to_string(entry.size) +
                      " bytes. If you trust it, unzip it and zip it with `zip -0 -r`");
  }
  return zip_.read(entry);
}

bool TorchFileReader::is_tensor(const Object& object) {
  if (object.kind() != Object::Kind::Call || object.items()[0]->kind() != Object::Kind::Global) return false;
  const std::string_view module = object.items()[0]->items()[0]->text();
  return module == "torch._utils" || module == "torch._tensor";
}

at::Tensor TorchFileReader::tensor(const Object& object) {
  if (const auto known = tensors_.find(&object); known != tensors_.end()) return known->second;
  if (object.kind() != Object::Kind::Call) object.fail_expecting("a weight", "a tensor");
  check_limit(tensors_.size() + 1, limits::kTensors, "tensors");
  // A tensor made in inference mode could never be trained or changed outside it.
  const c10::InferenceMode ordinary_tensors(false);
  return tensors_.emplace(&object, rebuild(*object.items()[0], *object.items()[1], 0)).first->second;
}

at::Tensor TorchFileReader::rebuild(const Object& function, const Object& arguments, int depth) {
  constexpr const char* kWhat = "a tensor's description";
  if (depth > 3) fail_damaged("a tensor is described in terms of itself");
  if (function.is_global("torch._utils", "_rebuild_tensor_v2")) {
    return rebuild_view(arguments.as_sequence(kWhat, 6), /*names_dtype=*/false);
  }
  if (function.is_global("torch._utils", "_rebuild_tensor_v3")) {
    return rebuild_view(arguments.as_sequence(kWhat, 7), /*names_dtype=*/true);
  }
  if (function.is_global("torch._utils", "_rebuild_parameter") ||
      function.is_global("torch._utils", "_rebuild_parameter_with_state")) {
    const Object::Items parts = arguments.as_sequence(kWhat, 2);
    if (parts[0]->kind() != Object::Kind::Call) parts[0]->fail_expecting("a parameter's data", "a tensor");
    at::Tensor data = rebuild(*parts[0]->items()[0], *parts[0]->items()[1], depth + 1);
    require_grad_if(parts[1], data);
    return data;
  }
  // A tensor that has Python attributes, such as an `nn.Buffer`. They are left behind.
  if (function.is_global("torch._tensor", "_rebuild_from_type_v2")) {
    const Object::Items parts = arguments.as_sequence(kWhat, 3);
    return rebuild(*parts[0], *parts[2], depth + 1);
  }
  throw FormatError("kiln reads only plain dense tensors, and one here is to be made by " + function.description());
}

at::Tensor TorchFileReader::rebuild_view(Object::Items arguments, bool names_dtype) {
  if (arguments[0]->kind() != Object::Kind::PersistentId) arguments[0]->fail_expecting("a tensor's data", "a storage");
  const Object::Items id = arguments[0]->items()[0]->as_sequence("a storage's id", 5);
  const ir::DType stored_dtype = storage_dtype(*id[1]);
  const std::int64_t stored_count = verify_layout({{id[4]->as_integer("a storage's size")}, {1}});
  const std::int64_t bytes = stored_count * ir::size_of(stored_dtype);

  const ir::DType dtype = names_dtype ? named_dtype(*arguments[6]) : stored_dtype;
  const ir::Layout layout{.sizes = read_shape(*arguments[2], "a tensor's sizes"),
                          .strides = read_shape(*arguments[3], "a tensor's strides"),
                          .offset = arguments[1]->as_integer("a tensor's offset")};
  check_limit(dimensions_ += layout.sizes.size(), limits::kAllDimensions, "dimensions in its tensors");
  const std::int64_t held = bytes / ir::size_of(dtype);
  if (verify_layout(layout) > held) fail_damaged("a tensor reaches past the end of its storage");
  check_limit(ir::element_count(layout.sizes), std::max(held, limits::kExpandedElements),
              "elements in an expanded tensor");

  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage(id[2]->as_text("a storage's key"), bytes)), c10::DispatchKey::CPU,
      c10::scalarTypeToTypeMeta(static_cast<at::ScalarType>(dtype)));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes, layout.strides, layout.offset);
  require_grad_if(arguments[4], tensor);
  if (const std::size_t flags = names_dtype ? 7 : 6; flags < arguments.size()) {
    apply_lazy_flags(*arguments[flags], tensor);
  }
  return tensor;
}

const c10::Storage& TorchFileReader::storage(std::string_view key, std::int64_t bytes) {
  const ZipEntry* entry = key.size() > limits::kNameBytes ? nullptr : find_entry("data/" + std::string(key));
  if (entry == nullptr) fail_damaged("it lacks the storage " + in_quotes(key));
  if (std::cmp_not_equal(entry->size, bytes)) {
    fail_damaged(in_quotes(entry->name) + " should have " + std::to_string(bytes) + " bytes, but has " +
                 std::to_string(entry->size));
  }
  c10::Storage& storage = storages_[{entry->header_offset, entry}];
  if (!storage) {
    storage = c10::Storage(c10::Storage::use_byte_size_t(), entry->size, c10::DataPtr(nullptr, at::kCPU),
                           c10::GetCPUAllocator(), /*resizable=*/true);
  }
  return storage;
}

void TorchFileReader::forget_pickle() {
  tensors_.clear();
  document_.reset();
}

void TorchFileReader::read_storages(Backing backing) {
  // A smaller model's second copy is not worth a file.
  constexpr std::uint64_t kSmallestSnapshot = 128 << 20;
  std::shared_ptr<char> mapping;
  if (backing == Backing::File) mapping = source_->map();
  if (backing == Backing::Snapshot && source_->size() >= kSmallestSnapshot) mapping = source_->map_snapshot();
  for (const auto& [place, storage] : storages_) {
    const ZipEntry& entry = *place.second;
    if (mapping && !entry.deflated && entry.size > 0) {
      if (const std::uint64_t offset = zip_.data_offset(entry); offset % zip::kAlignment == 0) {
        if (backing == Backing::Snapshot) ZipReader::verify(entry, {mapping.get() + offset, entry.size});
        storage.set_data_ptr_noswap(share_mapping(mapping, offset, backing));
        continue;
      }
    }
    c10::DataPtr data = c10::GetCPUAllocator()->allocate(entry.size);
    prefer_huge_pages(data.get(), entry.size);
    zip_.read_into(entry, {static_cast<char*>(data.get()), entry.size});
    storage.set_data_ptr_noswap(std::move(data));
  }
}

}  // namespace kiln::serialize
