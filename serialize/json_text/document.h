#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

/// A reader of JSON whose time and memory are a small multiple of the text's size, whatever the text is. A tree of
/// nlohmann's values takes up to 160 bytes for each, and its parser copies a long token several times.
namespace kiln::serialize::json_text {

/// A value or a key. They are listed in the order of the text, so a container's contents follow it.
struct Token {
  std::uint32_t start = 0;
  /// For a container, the number of tokens inside it. For anything else, its length in the text.
  std::uint32_t extent = 0;
};

/// A place in a `Document`, which must outlive it. It is also the iterator over the items of an array.
class Value {
 public:
  Value(const char* text, const Token* token) : text_(text), token_(token) {}

  [[nodiscard]] bool is_null() const { return lead() == 'n'; }
  [[nodiscard]] bool is_boolean() const { return lead() == 't' || lead() == 'f'; }
  [[nodiscard]] bool is_true() const { return lead() == 't'; }
  [[nodiscard]] bool is_string() const { return lead() == '"'; }
  [[nodiscard]] bool is_array() const { return lead() == '['; }
  [[nodiscard]] bool is_object() const { return lead() == '{'; }
  /// A number without a fraction or an exponent.
  [[nodiscard]] bool is_integer() const;

  /// Of an integer. Nothing where it does not fit.
  [[nodiscard]] std::optional<std::int64_t> integer() const;
  /// Of a string.
  [[nodiscard]] std::string text() const;
  /// The last member of that name. Nothing where there is none, or this is no object. It takes linear time.
  [[nodiscard]] std::optional<Value> find(std::string_view key) const;

  /// The items of an array, or an object's keys and values in turn. Anything else has none.
  [[nodiscard]] Value begin() const { return {text_, token_ + 1}; }
  [[nodiscard]] Value end() const { return {text_, token_ + 1 + (is_array() || is_object() ? token_->extent : 0)}; }
  /// How many of those there are. It takes linear time.
  [[nodiscard]] std::size_t size() const;

  Value operator*() const { return *this; }
  Value& operator++() { return *this = end(); }
  bool operator==(const Value&) const = default;

 private:
  [[nodiscard]] char lead() const { return text_[token_->start]; }
  [[nodiscard]] std::string_view spelling() const { return {text_ + token_->start, token_->extent}; }
  [[nodiscard]] bool spells(std::string_view key) const;

  const char* text_;
  const Token* token_;
};

class Document {
 public:
  /// Throws `FormatError` for anything but JSON within the limits on a program. `text` must outlive the document.
  explicit Document(std::string_view text);

  [[nodiscard]] Value root() const { return {text_, tokens_.data()}; }

 private:
  const char* text_ = nullptr;
  std::vector<Token> tokens_;
};

}  // namespace kiln::serialize::json_text
