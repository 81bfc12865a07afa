#include "serialize/json_text/document.h"

#include <algorithm>
#include <charconv>

#include "serialize/errors.h"
#include "serialize/limits.h"
#include "serialize/text.h"

namespace kiln::serialize::json_text {
namespace {

constexpr std::size_t kLongestEscapeOfAByte = 6;

void require(bool holds) {
  if (!holds) fail_damaged("its program is not JSON");
}

bool is_digit(char c) { return c >= '0' && c <= '9'; }

// Each of these removes what it reads from the front of `rest`.

bool accept(std::string_view& rest, std::string_view word) {
  if (!rest.starts_with(word)) return false;
  rest.remove_prefix(word.size());
  return true;
}

template <typename Predicate>
std::size_t skip_while(std::string_view& rest, const Predicate& holds) {
  const auto count = static_cast<std::size_t>(std::ranges::find_if_not(rest, holds) - rest.begin());
  rest.remove_prefix(count);
  return count;
}

char32_t read_utf16_unit(std::string_view& rest) {
  std::uint16_t unit = 0;
  const std::string_view digits = rest.substr(0, 4);
  require(std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16).ptr - digits.data() == 4);
  rest.remove_prefix(4);
  return unit;
}

/// From after the backslash.
char32_t read_escape(std::string_view& rest) {
  if (accept(rest, "u")) {
    const char32_t first = read_utf16_unit(rest);
    if (first < 0xD800 || first > 0xDFFF) return first;
    require(first < 0xDC00 && accept(rest, "\\u"));
    const char32_t second = read_utf16_unit(rest);
    require(second >= 0xDC00 && second <= 0xDFFF);
    return 0x10000 + ((first - 0xD800) << 10) + (second - 0xDC00);
  }
  constexpr std::string_view kLetters = "\"\\/bfnrt";
  constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
  require(!rest.empty());
  const auto* letter = std::ranges::find(kLetters, rest.front());
  require(letter != kLetters.end());
  rest.remove_prefix(1);
  return static_cast<unsigned char>(kMeanings[letter - kLetters.begin()]);
}

/// From after the opening quote.
void skip_string(std::string_view& rest) {
  while (true) {
    skip_while(rest, [](unsigned char c) { return c >= 0x20 && c != '"' && c != '\\'; });
    if (!accept(rest, "\\")) break;
    read_escape(rest);
  }
  require(accept(rest, "\""));
}

void skip_number(std::string_view& rest) {
  accept(rest, "-");
  require(accept(rest, "0") || skip_while(rest, is_digit) > 0);
  if (accept(rest, ".")) require(skip_while(rest, is_digit) > 0);
  if (accept(rest, "e") || accept(rest, "E")) {
    if (!accept(rest, "+")) accept(rest, "-");
    require(skip_while(rest, is_digit) > 0);
  }
}

void append_utf8(std::string& text, char32_t point) {
  if (point < 0x80) {
    text += static_cast<char>(point);
    return;
  }
  int more = 1 + static_cast<int>(point >= 0x800) + static_cast<int>(point >= 0x10000);
  text += static_cast<char>((0xFF80U >> more) | (point >> (6 * more)));
  while (more-- > 0) text += static_cast<char>(0x80 | ((point >> (6 * more)) & 0x3F));
}

class Parser {
 public:
  explicit Parser(std::string_view text) : size_(text.size()), rest_(text) {}

  std::vector<Token> run() && {
    value(1);
    skip_space();
    require(rest_.empty());
    return std::move(tokens_);
  }

 private:
  void value(std::size_t depth) {
    check_limit(++values_, limits::kProgramValues, "JSON values in its program");
    const std::size_t token = begin_token();
    if (rest_.starts_with('[') || rest_.starts_with('{')) {
      contents(depth);
      tokens_[token].extent = static_cast<std::uint32_t>(tokens_.size() - token - 1);
      return;
    }
    if (accept(rest_, "\"")) {
      skip_string(rest_);
    } else if (!accept(rest_, "null") && !accept(rest_, "true") && !accept(rest_, "false")) {
      skip_number(rest_);
    }
    end_last_token();
  }

  void contents(std::size_t depth) {
    check_limit(depth, limits::kProgramDepth, "levels of nesting in its program");
    const bool is_object = rest_.starts_with('{');
    const char closing = is_object ? '}' : ']';
    rest_.remove_prefix(1);
    if (accept_mark(closing)) return;
    do {
      if (is_object) key();
      value(depth + 1);
    } while (accept_mark(','));
    require(accept_mark(closing));
  }

  void key() {
    begin_token();
    require(accept(rest_, "\""));
    skip_string(rest_);
    end_last_token();
    require(accept_mark(':'));
  }

  void skip_space() {
    skip_while(rest_, [](char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; });
  }

  bool accept_mark(char mark) {
    skip_space();
    return accept(rest_, {&mark, 1});
  }

  [[nodiscard]] std::uint32_t position() const { return static_cast<std::uint32_t>(size_ - rest_.size()); }

  std::size_t begin_token() {
    skip_space();
    tokens_.push_back({.start = position()});
    return tokens_.size() - 1;
  }

  void end_last_token() { tokens_.back().extent = position() - tokens_.back().start; }

  std::size_t size_;
  std::string_view rest_;
  std::vector<Token> tokens_;
  std::size_t values_ = 0;
};

}  // namespace

bool Value::is_integer() const {
  return (lead() == '-' || is_digit(lead())) && std::ranges::all_of(spelling().substr(1), is_digit);
}

std::optional<std::int64_t> Value::integer() const {
  const std::string_view digits = spelling();
  std::int64_t number = 0;
  if (std::from_chars(digits.data(), digits.data() + digits.size(), number).ec != std::errc()) return std::nullopt;
  return number;
}

std::string Value::text() const {
  std::string_view rest = spelling().substr(1, token_->extent - 2);
  std::string text;
  text.reserve(rest.size());
  while (!rest.empty()) {
    if (accept(rest, "\\")) {
      append_utf8(text, read_escape(rest));
    } else {
      const std::string_view plain = rest.substr(0, rest.find('\\'));
      text += plain;
      rest.remove_prefix(plain.size());
    }
  }
  return text;
}

bool Value::spells(std::string_view key) const {
  const std::string_view inside = spelling().substr(1, token_->extent - 2);
  if (inside.size() < key.size() || inside.size() > kLongestEscapeOfAByte * key.size()) return false;
  return inside.find('\\') == std::string_view::npos ? inside == key : text() == key;
}

std::optional<Value> Value::find(std::string_view key) const {
  std::optional<Value> found;
  if (!is_object()) return found;
  for (Value name = begin(); name != end(); name = name.end().end()) {
    if (name.spells(key)) found = name.end();
  }
  return found;
}

std::size_t Value::size() const {
  std::size_t count = 0;
  for (Value item = begin(); item != end(); ++item) ++count;
  return count;
}

Document::Document(std::string_view text) {
  check_limit(text.size(), limits::kProgramBytes, "bytes of program");
  require(is_utf8(text));
  tokens_ = Parser(text).run();
  text_ = &text.front();
}

}  // namespace kiln::serialize::json_text
