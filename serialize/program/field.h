#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "serialize/errors.h"
#include "serialize/json_text/document.h"
#include "serialize/text.h"

namespace kiln::serialize {

/// A JSON value that knows where it is in the program, so that a `FormatError` can say so. It points at its parent,
/// and must not outlive it.
class Field {
 public:
  explicit Field(json_text::Value root) : value_(root) {}

  [[nodiscard]] json_text::Value json() const { return value_; }
  [[nodiscard]] bool has(const char* key) const { return value_.find(key).has_value(); }

  [[nodiscard]] Field member(const char* key) const {
    const auto found = value_.find(key);
    if (!found) fail("should be an object with the key '" + std::string(key) + "'");
    return {*found, this, key, 0};
  }

  /// An item of a list of two.
  [[nodiscard]] Field half(std::size_t index) const {
    if (!value_.is_array() || value_.size() != 2) fail("should be a list of two");
    return {index == 0 ? value_.begin() : ++value_.begin(), this, nullptr, index};
  }

  template <typename Read>
  [[nodiscard]] auto each(const Read& read) const {
    if (!value_.is_array()) fail("should be a list");
    std::vector<decltype(read(*this))> items;
    // Most lists are short. A long one earns its memory item by item.
    items.reserve(std::min<std::size_t>(value_.size(), 64));
    for (const json_text::Value item : value_) items.push_back(read(Field(item, this, nullptr, items.size())));
    return items;
  }

  [[nodiscard]] bool boolean() const {
    if (!value_.is_boolean()) fail("should be true or false");
    return value_.is_true();
  }

  template <typename Integer>
  [[nodiscard]] Integer integer() const {
    if (!value_.is_integer()) fail("should be an integer");
    const auto number = value_.integer();
    if (!number || !std::in_range<Integer>(*number)) fail("is out of range");
    return static_cast<Integer>(*number);
  }

  [[nodiscard]] std::string text() const {
    if (!value_.is_string()) fail("should be a string");
    return value_.text();
  }

  template <typename Enum>
  [[nodiscard]] Enum one_of(std::span<const std::string_view> spellings) const {
    const std::string word = text();
    for (std::size_t i = 0; i < spellings.size(); ++i) {
      if (spellings[i] == word) return static_cast<Enum>(i);
    }
    fail_unknown(in_quotes(word));
  }

  [[noreturn]] void fail(const std::string& complaint) const { fail_damaged(path() + " " + complaint); }

  /// For what a later version may have added to the format.
  [[noreturn]] void fail_unknown(const std::string& what) const {
    throw FormatError(path() + " holds " + what +
                      ", which kiln " KILN_VERSION " does not know. If a newer kiln wrote the file, upgrade");
  }

 private:
  Field(json_text::Value value, const Field* parent, const char* key, std::size_t index)
      : value_(value), parent_(parent), key_(key), index_(index) {}

  [[nodiscard]] std::string path() const {
    if (parent_ == nullptr) return "program";
    return parent_->path() + (key_ != nullptr ? "." + std::string(key_) : "[" + std::to_string(index_) + "]");
  }

  json_text::Value value_;
  const Field* parent_ = nullptr;
  const char* key_ = nullptr;
  std::size_t index_ = 0;
};

}  // namespace kiln::serialize
