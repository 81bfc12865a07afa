#pragma once

#include <cstdint>
#include <memory_resource>
#include <span>
#include <string>
#include <string_view>

namespace kiln::serialize::pickle {

/// What a pickle describes, left as a description: a `Global` is never imported and a `Call` is never made.
/// Objects may refer to each other in cycles, so whatever walks them must bound its own depth.
/// One byte of a pickle can make one, so they are small, and they own nothing.
class Object {
 public:
  enum class Kind : std::uint8_t {
    None,
    Bool,          ///< In `number`.
    Integer,       ///< In `number`.
    Text,          ///< In `text`.
    Bytes,         ///< In `text`.
    Tuple,         ///< In `items`.
    List,          ///< In `items`.
    Dict,          ///< `items` holds the keys and values in turn. An `OrderedDict` is one too.
    Global,        ///< `items` holds its module and its name, as text.
    Call,          ///< `items` holds the callable, its arguments, and then any state that is set on the result.
    PersistentId,  ///< `items` holds the id.
    Other,         ///< A float, a set or a huge integer: nothing that kiln needs the value of.
  };
  using Items = std::span<const Object* const>;

  /// None, or a container that has no items yet.
  explicit Object(Kind kind) : kind_(kind), items_(nullptr) {}
  Object(Kind kind, std::int64_t number) : kind_(kind), number_(number) {}
  Object(Kind kind, std::string_view text)
      : kind_(kind), size_(static_cast<std::uint32_t>(text.size())), text_(text.data()) {}

  /// To a container.
  void append(Items more, std::pmr::memory_resource& arena);

  [[nodiscard]] Kind kind() const { return kind_; }
  // Each is zero or empty for a kind that has none.
  [[nodiscard]] std::int64_t number() const { return kind_ == Kind::Bool || kind_ == Kind::Integer ? number_ : 0; }
  [[nodiscard]] std::string_view text() const { return has_text() ? std::string_view(text_, size_) : ""; }
  [[nodiscard]] Items items() const { return has_text() || size_ == 0 ? Items() : Items(items_, size_); }

  [[nodiscard]] bool is_global(std::string_view module, std::string_view name) const;
  [[nodiscard]] bool is_call_of(std::string_view module, std::string_view name) const;
  /// The value that a dict has for a text key. Null where it has none, or this is no dict.
  [[nodiscard]] const Object* find(std::string_view key) const;
  /// For messages: "a list", "an object made by 'torch.nn.modules.linear.Linear'".
  [[nodiscard]] std::string description() const;

  // Each throws a `FormatError` that names `what` where the object is of another kind.
  [[nodiscard]] std::int64_t as_integer(const char* what) const;
  [[nodiscard]] std::string_view as_text(const char* what) const;
  [[nodiscard]] std::string as_bytes(const char* what) const;
  /// The items of a tuple or list, of which there are `at_least` so many.
  [[nodiscard]] Items as_sequence(const char* what, std::size_t at_least = 0) const;
  [[noreturn]] void fail_expecting(const char* what, const char* expected) const;

 private:
  [[nodiscard]] bool has_text() const { return kind_ == Kind::Text || kind_ == Kind::Bytes; }

  Kind kind_;
  bool has_grown_ = false;
  std::uint32_t size_ = 0;
  union {
    std::int64_t number_;
    const char* text_;
    const Object** items_;
  };
};

}  // namespace kiln::serialize::pickle
