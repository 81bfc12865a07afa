#pragma once

#include <torch/csrc/jit/serialization/pickler_helper.h>

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>

namespace kiln::serialize::pickle {

/// Writes a protocol 2 pickle, with only the opcodes that `torch.load` accepts by default. Each call pushes a value.
class Writer {
 public:
  /// Pushes the items of a container. A dict's are its keys and values in turn.
  using Items = std::function<void()>;

  Writer();

  void boolean(bool value) { emit(value ? Opcode::NEWTRUE : Opcode::NEWFALSE); }
  void integer(std::int64_t value);
  void integers(std::span<const std::int64_t> values);
  /// `value` must be UTF-8.
  void text(std::string_view value);
  void bytes(std::string_view value);
  void global(std::string_view module, std::string_view name);
  void tuple(const Items& items);
  void list(const Items& items);
  void dict(const Items& items);
  void call(std::string_view module, std::string_view name, const Items& arguments);
  void persistent_id(const Items& items);
  /// Copies a part of another protocol 2 pickle, which must not use the memo.
  void opcodes(std::string_view part) { pickle_ += part; }

  /// Runs `push_value` the first time that it meets `key`, and pushes that same object every later time.
  void shared(const std::string& key, const Items& push_value);

  std::string finish() &&;

 private:
  using Opcode = torch::jit::PickleOpCode;

  void emit(Opcode opcode) { pickle_ += static_cast<char>(opcode); }
  void marked(const Items& items, Opcode end);

  std::string pickle_;
  std::map<std::string, std::uint32_t> memo_;
};

}  // namespace kiln::serialize::pickle
