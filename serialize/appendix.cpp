#include "serialize/appendix.h"

#include <map>

#include "serialize/support/bytes.h"
#include "serialize/support/errors.h"
#include "serialize/support/text.h"
#include "serialize/torch_file/writer.h"

namespace kiln::serialize {
namespace {

/// A pickle ends in a full stop, so it cannot be taken for one with an appendix.
constexpr std::string_view kAppendixMark = "kiln";
constexpr std::size_t kAppendixFooterBytes = sizeof(std::uint64_t) + kAppendixMark.size();

const at::Tensor& tensor_at(const pickle::Object& position, const OpaqueOriginal& original) {
  const std::int64_t index = position.as_integer("a tensor of its state dict");
  if (index < 0 || index >= std::ssize(original.tensors))
    fail_damaged("its state dict refers to a tensor that it lacks");
  return original.tensors[index];
}

}  // namespace

OriginalParts split_original(const std::optional<OpaqueOriginal>& original) {
  if (!original) return {};
  const std::string_view bytes = original->pickle;
  if (bytes.size() < kAppendixFooterBytes || !bytes.ends_with(kAppendixMark)) return {bytes, {}};
  const std::size_t end = bytes.size() - kAppendixFooterBytes;
  const auto size = ByteCursor(bytes.substr(end), "its original").integer<std::uint64_t>();
  if (size > end) fail_damaged("its original is shorter than its appendix");
  return {bytes.substr(0, end - size), bytes.substr(end - size, size)};
}

std::string join_original(OriginalParts parts) {
  std::string bytes(parts.pickle);
  if (parts.appendix.empty()) return bytes;
  bytes += parts.appendix;
  append_integers(bytes, std::uint64_t{parts.appendix.size()});
  bytes += kAppendixMark;
  return bytes;
}

PythonStateDict::PythonStateDict(const std::optional<OpaqueOriginal>& original) {
  const std::string_view bytes = split_original(original).appendix;
  if (bytes.empty()) return;
  const pickle::Object& root = appendix_.emplace(std::string(bytes)).root();
  pieces_ = root.find("state_dict");
  const pickle::Object* differs = root.find("differs_from_table");
  differs_from_table_ = pieces_ != nullptr && differs != nullptr && differs->number() != 0;
}

void PythonStateDict::push(TorchFileWriter& file, const Contents& contents) const {
  if (pieces_ == nullptr || !contents.original) return;
  std::map<std::string_view, const at::Tensor*> rows;
  for (const NamedTensors* tensors : {&contents.state_dict, &contents.constants}) {
    for (const auto& [name, tensor] : *tensors) rows.emplace(name, &tensor);
  }
  using Kind = pickle::Object::Kind;
  for (const pickle::Object* piece : pieces_->as_sequence("its state dict")) {
    if (piece->kind() == Kind::Bytes) {
      file.pickle().opcodes(piece->text());
    } else if (piece->kind() == Kind::Text) {
      const auto row = rows.find(piece->text());
      if (row == rows.end()) fail_damaged("its state dict refers to " + in_quotes(piece->text()) + ", which it lacks");
      file.tensor(*row->second, row->first, /*requires_grad=*/false);
    } else if (piece->kind() == Kind::Integer) {
      file.tensor(tensor_at(*piece, *contents.original), "(an entry of the state dict)", /*requires_grad=*/false);
    } else {
      const pickle::Object::Items storage = piece->as_sequence("a storage of its state dict", 3);
      file.storage(tensor_at(*storage[0], *contents.original).storage(), storage[1]->as_text("a storage's class"),
                   storage[2]->as_integer("a storage's length"));
    }
  }
}

}  // namespace kiln::serialize
