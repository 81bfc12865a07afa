#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::serialize::pickle {

/// What a pickle describes, left as a description: a `Global` is never imported and a `Call` is never made.
/// Objects may refer to each other in cycles, so whatever walks them must bound its own depth.
struct Object {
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
  using Items = std::vector<const Object*>;

  Kind kind = Kind::None;
  std::int64_t number = 0;
  std::string_view text;
  Items items;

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
  [[nodiscard]] const Items& as_sequence(const char* what, std::size_t at_least = 0) const;
  [[noreturn]] void fail_expecting(const char* what, const char* expected) const;
};

}  // namespace kiln::serialize::pickle
