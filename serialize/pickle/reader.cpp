#include "serialize/pickle/reader.h"

#include <torch/csrc/jit/serialization/pickler_helper.h>

#include <cstring>
#include <utility>
#include <vector>

#include "serialize/support/bytes.h"
#include "serialize/support/limits.h"

namespace kiln::serialize::pickle {
namespace {

using Kind = Object::Kind;
using Opcode = torch::jit::PickleOpCode;

/// Protocol 5 added it, and LibTorch's list ends with protocol 4.
constexpr auto kByteArray8 = static_cast<Opcode>('\x96');

/// Pickle's stack machine, for the opcodes that Python writes under protocols 2 to 5, less those for extension codes
/// and out-of-band buffers.
class Machine {
 public:
  Machine(std::string_view bytes, std::pmr::memory_resource& arena) : bytes_(bytes, "its pickle"), arena_(&arena) {}

  const Object* run() {
    check_limit(bytes_.rest().size(), limits::kPickleBytes, "bytes of pickle");
    for (std::size_t count = 1;; ++count) {
      check_limit(count, limits::kPickleOpcodes, "pickle opcodes");
      const auto opcode = bytes_.integer<Opcode>();
      if (opcode == Opcode::STOP) return &top();
      step(opcode == kByteArray8 ? Opcode::BINBYTES8 : opcode);
    }
  }

 private:
  void step(Opcode opcode) {
    using std::uint16_t, std::uint32_t, std::uint64_t, std::uint8_t;
    // One line for each opcode reads as the table that it is.
    // clang-format off
    switch (opcode) {
      case Opcode::PROTO: bytes_.take(1); break;
      case Opcode::FRAME: bytes_.take(8); break;
      case Opcode::MARK: marks_.push_back(stack_.size()); break;
      case Opcode::POP: pop(1); break;
      case Opcode::POP_MARK: pop_to_mark(); break;

      case Opcode::NONE: push(Kind::None); break;
      case Opcode::NEWTRUE: push(Kind::Bool, 1); break;
      case Opcode::NEWFALSE: push(Kind::Bool, 0); break;
      case Opcode::BININT1: push(Kind::Integer, bytes_.integer<uint8_t>()); break;
      case Opcode::BININT2: push(Kind::Integer, bytes_.integer<uint16_t>()); break;
      case Opcode::BININT: push(Kind::Integer, bytes_.integer<std::int32_t>()); break;
      case Opcode::LONG1: push_long(counted<uint8_t>()); break;
      case Opcode::LONG4: push_long(counted<uint32_t>()); break;
      case Opcode::BINFLOAT: bytes_.take(8); push(Kind::Other); break;

      case Opcode::SHORT_BINUNICODE: case Opcode::SHORT_BINSTRING: push(Kind::Text, counted<uint8_t>()); break;
      case Opcode::BINUNICODE: case Opcode::BINSTRING: push(Kind::Text, counted<uint32_t>()); break;
      case Opcode::BINUNICODE8: push(Kind::Text, counted<uint64_t>()); break;
      case Opcode::SHORT_BINBYTES: push(Kind::Bytes, counted<uint8_t>()); break;
      case Opcode::BINBYTES: push(Kind::Bytes, counted<uint32_t>()); break;
      case Opcode::BINBYTES8: push(Kind::Bytes, counted<uint64_t>()); break;

      case Opcode::EMPTY_TUPLE: push(Kind::Tuple); break;
      case Opcode::TUPLE: push_holding(Kind::Tuple, pop_to_mark()); break;
      case Opcode::TUPLE1: push_holding(Kind::Tuple, pop(1)); break;
      case Opcode::TUPLE2: push_holding(Kind::Tuple, pop(2)); break;
      case Opcode::TUPLE3: push_holding(Kind::Tuple, pop(3)); break;
      case Opcode::EMPTY_LIST: push(Kind::List); break;
      case Opcode::APPEND: extend(Kind::List, pop(1)); break;
      case Opcode::APPENDS: extend(Kind::List, pop_to_mark()); break;
      case Opcode::EMPTY_DICT: push(Kind::Dict); break;
      case Opcode::SETITEM: extend(Kind::Dict, pop(2)); break;
      case Opcode::SETITEMS: extend(Kind::Dict, pop_to_mark()); break;
      case Opcode::EMPTY_SET: push(Kind::Other); break;
      case Opcode::ADDITEMS: extend(Kind::Other, pop_to_mark()); break;
      case Opcode::FROZENSET: push_holding(Kind::Other, pop_to_mark()); break;

      case Opcode::BINPUT: remember(bytes_.integer<uint8_t>()); break;
      case Opcode::LONG_BINPUT: remember(bytes_.integer<uint32_t>()); break;
      case Opcode::MEMOIZE: remember(memo_.size()); break;
      case Opcode::BINGET: recall(bytes_.integer<uint8_t>()); break;
      case Opcode::LONG_BINGET: recall(bytes_.integer<uint32_t>()); break;

      case Opcode::GLOBAL: push_line(); push_line(); push_global(); break;
      case Opcode::STACK_GLOBAL: push_global(); break;
      case Opcode::REDUCE: case Opcode::NEWOBJ: push_call(); break;
      case Opcode::NEWOBJ_EX: pop(1); push_call(); break;
      case Opcode::BUILD: set_state(); break;
      case Opcode::BINPERSID: push_holding(Kind::PersistentId, pop(1)); break;

      default: fail_damaged("its pickle has the unknown opcode " + std::to_string(static_cast<uint8_t>(opcode)));
    }
    // clang-format on
  }

  template <typename Length>
  std::string_view counted() {
    return bytes_.take(bytes_.integer<Length>());
  }

  template <typename... Value>
  Object& push(Kind kind, Value... value) {
    return *stack_.emplace_back(std::pmr::polymorphic_allocator<>(arena_).new_object<Object>(kind, value...));
  }

  void push_holding(Kind kind, Object::Items items) { push(kind).append(items, *arena_); }

  void push_long(std::string_view digits) {
    if (digits.size() > sizeof(std::int64_t)) {
      push(Kind::Other);
      return;
    }
    std::int64_t value = !digits.empty() && (digits.back() & 0x80) != 0 ? -1 : 0;
    std::memcpy(&value, digits.data(), digits.size());
    push(Kind::Integer, value);
  }

  void push_line() {
    push(Kind::Text, bytes_.take(bytes_.rest().find('\n')));
    bytes_.take(1);
  }

  void push_global() {
    const Object::Items parts = pop(2);
    if (parts[0]->kind() != Kind::Text || parts[1]->kind() != Kind::Text) fail_damaged("its pickle misspells a name");
    push_holding(Kind::Global, parts);
  }

  void push_call() {
    const Object::Items parts = pop(2);
    if (parts[0]->is_global("collections", "OrderedDict") && parts[1]->items().empty()) {
      push(Kind::Dict);
    } else {
      push_holding(Kind::Call, parts);
    }
  }

  /// A dict's state is dropped: it is the `_metadata` of a `state_dict`.
  void set_state() {
    const Object::Items state = pop(1);
    if (top().kind() == Kind::Call) top().append(state, *arena_);
  }

  void extend(Kind kind, Object::Items items) {
    Object& container = top();
    if (container.kind() == Kind::Call) return;  // A subclass, whose items kiln never needs.
    if (container.kind() != kind || (kind == Kind::Dict && items.size() % 2 != 0)) {
      fail_damaged("its pickle adds items to " + container.description() + " that do not fit it");
    }
    container.append(items, *arena_);
  }

  void need(std::size_t count) const {
    if (stack_.size() - (marks_.empty() ? 0 : marks_.back()) < count) fail_damaged("its pickle lacks an operand");
  }

  Object& top() {
    need(1);
    return *stack_.back();
  }

  /// The result holds until the next pop.
  Object::Items pop(std::size_t count) {
    need(count);
    popped_.assign(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return popped_;
  }

  Object::Items pop_to_mark() {
    if (marks_.empty()) fail_damaged("its pickle ends a container that it never began");
    const Object::Items items = pop(stack_.size() - marks_.back());
    marks_.pop_back();
    return items;
  }

  void remember(std::size_t slot) {
    check_limit(slot, limits::kPickleOpcodes, "pickled objects");
    if (slot >= memo_.size()) memo_.resize(slot + 1);
    memo_[slot] = &top();
  }

  void recall(std::size_t slot) {
    if (slot >= memo_.size() || memo_[slot] == nullptr) fail_damaged("its pickle refers to an object that it lacks");
    stack_.push_back(memo_[slot]);
  }

  ByteCursor bytes_;
  std::pmr::memory_resource* arena_;
  std::vector<Object*> stack_;
  std::vector<const Object*> popped_;
  std::vector<std::size_t> marks_;
  std::vector<Object*> memo_;
};

}  // namespace

Document::Document(std::string bytes) : bytes_(std::move(bytes)), root_(Machine(bytes_, arena_).run()) {}

}  // namespace kiln::serialize::pickle
