#include "serialize/archive.h"

#include <torch/serialize/input-archive.h>
#include <torch/serialize/output-archive.h>

#include "serialize/archive_layout.h"
#include "serialize/support/errors.h"

namespace kiln::serialize {
namespace {

c10::IValue tuple_of(std::vector<c10::IValue> items) { return c10::ivalue::Tuple::create(std::move(items)); }

c10::IValue to_alternating(const NamedTensors& tensors) {
  std::vector<c10::IValue> items;
  for (const auto& [name, tensor] : tensors) items.insert(items.end(), {name, tensor});
  return tuple_of(std::move(items));
}

NamedTensors from_alternating(const c10::IValue& tuple) {
  const auto& items = tuple.toTupleRef().elements();
  NamedTensors tensors;
  for (std::size_t i = 0; i < items.size(); i += 2) {
    tensors.emplace_back(items.at(i).toStringRef(), items.at(i + 1).toTensor());
  }
  return tensors;
}

Contents contents_of_attribute(const c10::IValue& attribute) {
  const auto& items = attribute.toTupleRef().elements();
  Contents contents{.format = items.at(archive_layout::kFormat).toInt()};
  check_format(contents.format);
  contents.program = items.at(archive_layout::kProgram).toStringRef();
  contents.state_dict = from_alternating(items.at(archive_layout::kStateDict));
  contents.constants = from_alternating(items.at(archive_layout::kConstants));
  if (items.size() > archive_layout::kOriginal) {
    OpaqueOriginal original{.pickle = items.at(archive_layout::kOriginal).toStringRef()};
    for (const c10::IValue& tensor : items.at(archive_layout::kOriginalTensors).toTupleRef().elements()) {
      original.tensors.push_back(tensor.toTensor());
    }
    contents.original = std::move(original);
  }
  return contents;
}

}  // namespace

void write_to_archive(const State& state, torch::serialize::OutputArchive& archive) {
  const Contents contents = to_contents(state);
  std::vector<c10::IValue> items = {contents.format, contents.program, to_alternating(contents.state_dict),
                                    to_alternating(contents.constants)};
  if (contents.original) {
    items.emplace_back(contents.original->pickle);
    items.push_back(tuple_of({contents.original->tensors.begin(), contents.original->tensors.end()}));
  }
  archive.write(archive_layout::kAttribute, tuple_of(std::move(items)));
}

std::optional<State> read_from_archive(torch::serialize::InputArchive& archive, UnlistedOps unlisted) {
  c10::IValue attribute;
  if (!archive.try_read(archive_layout::kAttribute, attribute)) return std::nullopt;
  Contents contents;
  try {
    contents = contents_of_attribute(attribute);
  } catch (const c10::Error&) {
    fail_damaged("kiln's part of the archive has the wrong structure");
  }
  return from_contents(std::move(contents), unlisted);
}

}  // namespace kiln::serialize
