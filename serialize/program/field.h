#pragma once

#include <cstddef>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "serialize/support/errors.h"
#include "serialize/support/text.h"

namespace kiln::serialize {

/// A JSON value that knows where it is in the program, so that a `FormatError` can say so. It points at its parent,
/// and must not outlive it.
class Field {
 public:
  explicit Field(const nlohmann::json& root) : value_(&root) {}

  [[nodiscard]] const nlohmann::json& json() const { return *value_; }
  [[nodiscard]] bool has(const char* key) const { return value_->contains(key); }

  [[nodiscard]] Field member(const char* key) const {
    if (!has(key)) fail("should be an object with the key '" + std::string(key) + "'");
    return {value_->at(key), this, key, 0};
  }

  /// An item of a list of two.
  [[nodiscard]] Field half(std::size_t index) const {
    if (!value_->is_array() || value_->size() != 2) fail("should be a list of two");
    return {value_->at(index), this, nullptr, index};
  }

  template <typename Read>
  [[nodiscard]] auto each(const Read& read) const {
    if (!value_->is_array()) fail("should be a list");
    std::vector<decltype(read(*this))> items;
    items.reserve(value_->size());
    for (const nlohmann::json& item : *value_) items.push_back(read(Field(item, this, nullptr, items.size())));
    return items;
  }

  [[nodiscard]] bool boolean() const {
    if (!value_->is_boolean()) fail("should be true or false");
    return value_->get<bool>();
  }

  template <typename Integer>
  [[nodiscard]] Integer integer() const {
    if (!value_->is_number_integer()) fail("should be an integer");
    const bool fits = value_->is_number_unsigned() ? std::in_range<Integer>(value_->get<std::uint64_t>())
                                                   : std::in_range<Integer>(value_->get<std::int64_t>());
    if (!fits) fail("is out of range");
    return value_->get<Integer>();
  }

  [[nodiscard]] std::string text() const {
    if (!value_->is_string()) fail("should be a string");
    return value_->get<std::string>();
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
  Field(const nlohmann::json& value, const Field* parent, const char* key, std::size_t index)
      : value_(&value), parent_(parent), key_(key), index_(index) {}

  [[nodiscard]] std::string path() const {
    if (parent_ == nullptr) return "program";
    return parent_->path() + (key_ != nullptr ? "." + std::string(key_) : "[" + std::to_string(index_) + "]");
  }

  const nlohmann::json* value_;
  const Field* parent_ = nullptr;
  const char* key_ = nullptr;
  std::size_t index_ = 0;
};

}  // namespace kiln::serialize
