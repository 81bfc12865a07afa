#include "serialize/pickle/object.h"

#include <algorithm>
#include <bit>
#include <map>

#include "serialize/support/errors.h"
#include "serialize/support/text.h"

namespace kiln::serialize::pickle {
namespace {

std::string global_name(const Object& global) {
  return in_quotes(std::string(global.items()[0]->text()) + "." + std::string(global.items()[1]->text()));
}

/// The inverse of how protocol 2 spells bytes: as UTF-8 text whose code points are the bytes.
std::string latin1_of(std::string_view text, const char* what) {
  std::string bytes;
  bytes.reserve(text.size());
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto lead = static_cast<unsigned char>(text[i]);
    if (lead < 0x80) {
      bytes += text[i];
    } else if ((lead == 0xC2 || lead == 0xC3) && i + 1 < text.size()) {
      bytes += static_cast<char>(((lead & 3) << 6) | (text[++i] & 0x3F));
    } else {
      fail_damaged(std::string(what) + " holds a character that is not a byte");
    }
  }
  return bytes;
}

}  // namespace

void Object::append(Items more, std::pmr::memory_resource& arena) {
  if (more.empty()) return;
  // Most containers are filled at once and get just their size. One that grows doubles.
  const std::size_t size = size_ + more.size();
  if (size > (has_grown_ ? std::bit_ceil(size_) : size_)) {
    has_grown_ = size_ > 0;
    auto* const larger =
        std::pmr::polymorphic_allocator<const Object*>(&arena).allocate(has_grown_ ? std::bit_ceil(size) : size);
    std::ranges::copy(items(), larger);
    items_ = larger;
  }
  std::ranges::copy(more, items_ + size_);
  size_ = static_cast<std::uint32_t>(size);
}

bool Object::is_global(std::string_view module, std::string_view name) const {
  return kind_ == Kind::Global && items()[0]->text() == module && items()[1]->text() == name;
}

bool Object::is_call_of(std::string_view module, std::string_view name) const {
  return kind_ == Kind::Call && items()[0]->is_global(module, name);
}

const Object* Object::find(std::string_view key) const {
  if (kind_ != Kind::Dict) return nullptr;
  // From the end: the last of two equal keys is the one that Python keeps.
  for (std::size_t end = items().size(); end > 0; end -= 2) {
    if (items()[end - 2]->kind() == Kind::Text && items()[end - 2]->text() == key) return items()[end - 1];
  }
  return nullptr;
}

std::string Object::description() const {
  if (kind_ == Kind::Tuple || kind_ == Kind::List) return "a sequence of " + std::to_string(items().size());
  if (kind_ == Kind::Global) return "the name " + global_name(*this);
  if (kind_ == Kind::Call && items()[0]->kind() == Kind::Global) return "an object made by " + global_name(*items()[0]);
  static const std::map<Kind, const char*> names{{Kind::None, "None"},
                                                 {Kind::Bool, "a bool"},
                                                 {Kind::Integer, "an integer"},
                                                 {Kind::Text, "a string"},
                                                 {Kind::Bytes, "bytes"},
                                                 {Kind::Dict, "a dict"},
                                                 {Kind::Call, "an object"},
                                                 {Kind::PersistentId, "a storage"},
                                                 {Kind::Other, "a number or a set"}};
  return names.at(kind_);
}

void Object::fail_expecting(const char* what, const char* expected) const {
  fail_damaged(std::string(what) + " should be " + expected + ", but is " + description());
}

std::int64_t Object::as_integer(const char* what) const {
  if (kind_ != Kind::Integer) fail_expecting(what, "an integer");
  return number_;
}

std::string_view Object::as_text(const char* what) const {
  if (kind_ != Kind::Text) fail_expecting(what, "a string");
  return text();
}

std::string Object::as_bytes(const char* what) const {
  if (kind_ == Kind::Bytes) return std::string(text());
  if (!is_call_of("_codecs", "encode")) fail_expecting(what, "bytes");
  return latin1_of(items()[1]->as_sequence(what, 1)[0]->as_text(what), what);
}

Object::Items Object::as_sequence(const char* what, std::size_t at_least) const {
  if (kind_ != Kind::Tuple && kind_ != Kind::List) fail_expecting(what, "a sequence");
  if (items().size() < at_least) fail_expecting(what, "longer");
  return items();
}

}  // namespace kiln::serialize::pickle
