#include "serialize/pickle/writer.h"

#include <utility>

#include "serialize/support/bytes.h"

namespace kiln::serialize::pickle {

Writer::Writer() {
  emit(Opcode::PROTO);
  append_integers(pickle_, std::uint8_t{2});
}

void Writer::integer(std::int64_t value) {
  if (std::in_range<std::uint8_t>(value)) {
    append_integers(pickle_, Opcode::BININT1, static_cast<std::uint8_t>(value));
  } else if (std::in_range<std::int32_t>(value)) {
    append_integers(pickle_, Opcode::BININT, static_cast<std::int32_t>(value));
  } else {
    append_integers(pickle_, Opcode::LONG1, std::uint8_t{sizeof(value)}, value);
  }
}

void Writer::integers(std::span<const std::int64_t> values) {
  tuple([&] {
    for (const std::int64_t value : values) integer(value);
  });
}

void Writer::text(std::string_view value) {
  append_integers(pickle_, Opcode::BINUNICODE, static_cast<std::uint32_t>(value.size()));
  pickle_ += value;
}

// Protocol 2 has no opcode for bytes. Python spells them as text whose code points are the bytes.
void Writer::bytes(std::string_view value) {
  std::string code_points;
  for (const char byte : value) {
    const auto code = static_cast<unsigned char>(byte);
    if (code >= 0x80) code_points += static_cast<char>(0xC0 | (code >> 6));
    code_points += static_cast<char>(code >= 0x80 ? code & 0xBF : code);
  }
  call("_codecs", "encode", [&] {
    text(code_points);
    text("latin1");
  });
}

void Writer::global(std::string_view module, std::string_view name) {
  const std::string lines = std::string(module) + '\n' + std::string(name) + '\n';
  shared(lines, [&] {
    emit(Opcode::GLOBAL);
    pickle_ += lines;
  });
}

void Writer::marked(const Items& items, Opcode end) {
  emit(Opcode::MARK);
  items();
  emit(end);
}

void Writer::tuple(const Items& items) { marked(items, Opcode::TUPLE); }

void Writer::list(const Items& items) {
  emit(Opcode::EMPTY_LIST);
  marked(items, Opcode::APPENDS);
}

void Writer::dict(const Items& items) {
  emit(Opcode::EMPTY_DICT);
  marked(items, Opcode::SETITEMS);
}

void Writer::call(std::string_view module, std::string_view name, const Items& arguments) {
  global(module, name);
  tuple(arguments);
  emit(Opcode::REDUCE);
}

void Writer::persistent_id(const Items& items) {
  tuple(items);
  emit(Opcode::BINPERSID);
}

void Writer::shared(const std::string& key, const Items& push_value) {
  if (const auto known = memo_.find(key); known != memo_.end()) {
    append_integers(pickle_, Opcode::LONG_BINGET, known->second);
    return;
  }
  push_value();
  const auto slot = static_cast<std::uint32_t>(memo_.size());
  memo_.emplace(key, slot);
  append_integers(pickle_, Opcode::LONG_BINPUT, slot);
}

std::string Writer::finish() && {
  emit(Opcode::STOP);
  return std::move(pickle_);
}

}  // namespace kiln::serialize::pickle
