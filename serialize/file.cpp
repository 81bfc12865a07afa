#include "serialize/file.h"

#include <ostream>

#include "serialize/appendix.h"
#include "serialize/archive_layout.h"
#include "serialize/io/file_error.h"
#include "serialize/safetensors.h"
#include "serialize/support/errors.h"
#include "serialize/support/limits.h"
#include "serialize/support/text.h"
#include "serialize/torch_file/foreign.h"
#include "serialize/torch_file/reader.h"
#include "serialize/torch_file/writer.h"

namespace kiln::serialize {
namespace {

using pickle::Object;

constexpr std::string_view kLoad = "load";
constexpr std::string_view kSave = "save to";

/// The code below knows the cause of an error, and only this level knows the file. `path` is null for a stream.
template <typename Action>
auto naming_the_file(std::string_view verb, const std::filesystem::path* path, const Action& action) {
  const auto explained = [&](const Error& error) {
    const std::string file = path != nullptr ? "'" + printable(path->string()) + "'" : "the stream";
    return "kiln cannot " + std::string(verb) + " " + file + ": " + error.what();
  };
  try {
    return action();
  } catch (const FormatError& error) {
    if (verb == kSave) throw Error(explained(error));
    throw FormatError(explained(error));
  } catch (const FileError& error) {
    throw FileError(explained(error), error.number(), path != nullptr ? *path : "");
  } catch (const Error& error) {
    throw Error(explained(error));
  }
}

/// `contents` must outlive the result.
TorchFileWriter pickle_contents(const Contents& contents) {
  TorchFileWriter file;
  pickle::Writer& pickle = file.pickle();
  // As in any state dict, the tensors are detached. The program says which of them require gradients.
  const auto push_dict = [&](std::string_view key, const NamedTensors& tensors) {
    pickle.text(key);
    pickle.dict([&] {
      for (const auto& [name, tensor] : tensors) {
        pickle.text(name);
        file.tensor(tensor, name, /*requires_grad=*/false);
      }
    });
  };
  pickle.dict([&] {
    pickle.text("kiln_format");
    pickle.integer(contents.format);
    pickle.text("program");
    pickle.text(contents.program);
    const PythonStateDict own(contents.original);
    if (own.exists()) {
      pickle.text("state_dict");
      own.push(file, contents);
    } else {
      push_dict("state_dict", contents.state_dict);
    }
    if (own.differs_from_table()) push_dict("weights", contents.state_dict);
    push_dict("constants", contents.constants);
    if (!contents.original) return;
    check_limit(contents.original->tensors.size(), limits::kTensors, "tensors");
    pickle.text("original");
    pickle.bytes(contents.original->pickle);
    pickle.text("original_tensors");
    pickle.list([&] {
      for (const at::Tensor& tensor : contents.original->tensors) {
        file.tensor(tensor, "(an attribute of the original)", tensor.defined() && tensor.requires_grad());
      }
    });
  });
  return file;
}

/// The items of the saved dict, wherever the file keeps them. Null for one that it lacks.
class SavedItems {
 public:
  explicit SavedItems(const TorchFileReader& file) {
    const Object& root = file.root();
    if (root.is_call_of("kiln", "_rebuild")) {
      dict_ = root.items()[1]->as_sequence("what kiln._rebuild is called with", 1)[0];
    } else if (root.kind() == Object::Kind::Call && root.items().size() > 2) {
      tuple_ = root.items()[2]->find(archive_layout::kAttribute);
    } else {
      dict_ = &root;
    }
  }

  [[nodiscard]] const Object* find(const char* key, std::size_t position) const {
    if (tuple_ == nullptr) return dict_ == nullptr ? nullptr : dict_->find(key);
    const Object::Items items = tuple_->as_sequence("kiln's part of the archive");
    return position < items.size() ? items[position] : nullptr;
  }

  [[nodiscard]] const Object& at(const char* key, std::size_t position) const {
    const Object* item = find(key, position);
    if (item == nullptr) fail_damaged("it lacks " + in_quotes(key));
    return *item;
  }

 private:
  const Object* dict_ = nullptr;
  const Object* tuple_ = nullptr;
};

enum class OtherValues : std::uint8_t { Refuse, Skip };

NamedTensors read_named_tensors(TorchFileReader& file, const Object& dict, OtherValues others) {
  const bool alternates = dict.kind() == Object::Kind::Dict || dict.kind() == Object::Kind::Tuple;
  if (!alternates || dict.items().size() % 2 != 0) dict.fail_expecting("its weights", "a dict");
  check_limit(dict.items().size() / 2, limits::kTensors, "tensors");
  NamedTensors tensors;
  std::size_t name_bytes = 0;
  for (std::size_t i = 0; i < dict.items().size(); i += 2) {
    if (others == OtherValues::Skip && !TorchFileReader::is_tensor(*dict.items()[i + 1])) continue;
    const std::string_view name = dict.items()[i]->as_text("a tensor's name");
    check_limit(name.size(), limits::kNameBytes, "bytes in a tensor's name");
    check_limit(name_bytes += name.size(), limits::kAllNameBytes, "bytes in its tensors' names");
    tensors.emplace_back(name, file.tensor(*dict.items()[i + 1]));
  }
  return tensors;
}

OpaqueOriginal read_original(TorchFileReader& file, const Object& pickle, const Object& tensors) {
  // An archive has no bytes, only strings that need not be UTF-8.
  const bool is_string = pickle.kind() == Object::Kind::Text;
  OpaqueOriginal original{.pickle = is_string ? std::string(pickle.text()) : pickle.as_bytes("its original")};
  const Object::Items items = tensors.as_sequence("its original's tensors");
  check_limit(items.size(), limits::kTensors, "tensors");
  for (const Object* item : items) original.tensors.push_back(file.tensor(*item));
  return original;
}

Contents read_contents(TorchFileReader& file) {
  const SavedItems items(file);
  const Object* format = items.find("kiln_format", archive_layout::kFormat);
  if (format == nullptr) {
    throw FormatError(file.is_archive() ? describe_foreign_archive() : describe_foreign_pickle(file.root()));
  }
  Contents contents{.format = format->as_integer("its format number")};
  check_format(contents.format);
  const std::string_view program = items.at("program", archive_layout::kProgram).as_text("its program");
  check_limit(program.size(), limits::kProgramBytes, "bytes of program");
  contents.program = program;
  const char* weights = items.find("weights", archive_layout::kStateDict) != nullptr ? "weights" : "state_dict";
  contents.state_dict = read_named_tensors(file, items.at(weights, archive_layout::kStateDict), OtherValues::Refuse);
  contents.constants = read_named_tensors(file, items.at("constants", archive_layout::kConstants), OtherValues::Refuse);
  if (const Object* original = items.find("original", archive_layout::kOriginal)) {
    contents.original = read_original(file, *original, items.at("original_tensors", archive_layout::kOriginalTensors));
  }
  return contents;
}

State read_state(const Source& source, const LoadOptions& options) {
  TorchFileReader file(source);
  Contents contents = read_contents(file);
  file.forget_pickle();
  State state = from_contents(std::move(contents), options.unlisted_ops);
  file.read_storages(options.backing);
  return state;
}

const Object& find_state_dict(const TorchFileReader& file) {
  if (const Object* own = SavedItems(file).find("state_dict", archive_layout::kStateDict)) return *own;
  for (const char* key : {"model_state_dict", "model"}) {
    const Object* nested = file.root().find(key);
    if (nested != nullptr && nested->kind() == Object::Kind::Dict) return *nested;
  }
  if (file.root().kind() == Object::Kind::Dict) return file.root();
  if (file.is_archive()) throw FormatError("it is a TorchScript archive, not a state dict. Read it with torch::load");
  throw FormatError("it holds " + file.root().description() + ", not a state dict. Save model.state_dict() instead");
}

}  // namespace

void save(const State& state, const std::filesystem::path& path) {
  naming_the_file(kSave, &path, [&] {
    const Contents contents = to_contents(state);
    write_atomically(path, pickle_contents(contents).finish());
  });
}

void save(const State& state, std::ostream& stream) {
  naming_the_file(kSave, nullptr, [&] {
    const auto check_stream = [&] {
      if (stream.fail()) throw Error("writing to it failed");
    };
    const Contents contents = to_contents(state);
    const Producer produce = pickle_contents(contents).finish();
    produce([&](std::string_view bytes) {
      stream.write(bytes.data(), static_cast<std::streamsize>(bytes.size()));
      check_stream();
    });
    stream.flush();
    check_stream();
  });
}

State load(const std::filesystem::path& path, const LoadOptions& options) {
  return naming_the_file(kLoad, &path, [&] { return read_state(open_source(path), options); });
}

State load(std::istream& stream, const LoadOptions& options) {
  return naming_the_file(kLoad, nullptr, [&] { return read_state(open_source(stream), options); });
}

NamedTensors load_state_dict(const std::filesystem::path& path) {
  return naming_the_file(kLoad, &path, [&] {
    const auto source = open_source(path);
    if (is_safetensors(source.read(0, std::min<std::uint64_t>(source.size(), 16)))) return read_safetensors(source);
    TorchFileReader file(source);
    NamedTensors tensors = read_named_tensors(file, find_state_dict(file), OtherValues::Skip);
    file.read_storages(Backing::Memory);
    return tensors;
  });
}

}  // namespace kiln::serialize
