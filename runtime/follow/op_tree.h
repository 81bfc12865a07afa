#pragma once

#include <torch/csrc/autograd/variable.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "compiler/decompose/size_rules.h"
#include "runtime/follow/extents.h"

namespace kiln::follow {

class Ending;

/// An op that has run at one place in a segment, with what it gave. The ops from a first one down to this are that
/// segment so far, at any sizes, and number their values and storages together.
struct KnownOp {
  /// How to make one tensor of the result without running the op.
  struct Result {
    enum class Kind : std::uint8_t {
      New,
      Same,   ///< The argument itself.
      View,   ///< A view of the argument, as autograd knows it.
      Alias,  ///< It shares only the argument's memory and version, as after `detach`.
    };
    Kind kind = Kind::New;
    /// Among the op's tensor arguments.
    std::size_t argument = 0;
    torch::autograd::CreationMeta creation = torch::autograd::CreationMeta::DEFAULT;
    /// As it was learned.
    ir::Layout layout;
    /// Of a new one's storage, where it does not just fill it.
    std::int64_t bytes = 0;
    /// The op gives it a history.
    bool needs_gradient = false;
  };
  /// How the results' layouts are known at other sizes than the learned ones.
  enum class Foresight : std::uint8_t {
    None,
    ByRule,
    /// The op only makes views, so it is run on tensors without elements.
    ByStandIns,
  };

  const KnownOp* parent = nullptr;
  /// How many ops the segment has with this one.
  std::int64_t depth = 1;
  /// As in `OpKey`, when it was learned.
  std::vector<std::int64_t> key;
  std::vector<std::int64_t> given;
  std::uint64_t hash = 0;
  /// Such a call cannot be deferred, and the rest is empty.
  bool runs_at_once = false;

  /// Each scalar that may vary is a value here, and each of the key's `integers` is its position among the extents.
  ir::TraceNode node;
  ir::ObservedNode observed;
  /// Those that it adds: first for the operands that it is the first to use, and then for its results.
  std::vector<KnownValue> values;
  std::vector<ir::ObservedStorage> storages;
  std::vector<Result> results;
  std::size_t first_integer = 0;
  Foresight foresight = Foresight::None;
  const decompose::SizeRule* rule = nullptr;
  /// It gives a view where the strides allow one, and otherwise a copy.
  bool reshapes = false;
  bool took_other_kernel = false;
  bool moves_version = false;
  bool may_raise = false;
  /// About what deferring it gains, in nanoseconds.
  std::int64_t saving = 0;

  /// Something other than an op was seen to change an operand later in the segment.
  mutable std::atomic<bool> ends_segment = false;
  /// A long segment has gone on from it in two ways, so it ends here and both share its plan.
  mutable std::atomic<bool> forks = false;
  /// It has been a call's last op after this many others.
  mutable std::atomic<std::int64_t> was_last_after = -1;

  mutable std::atomic<const KnownOp*> first_child = nullptr;
  const KnownOp* sibling = nullptr;
  /// Null until a segment has ended here.
  mutable std::atomic<Ending*> ending = nullptr;
};

/// The segments that a wrapper's calls have run, with common beginnings shared. It only grows, and readers take no
/// lock.
class OpTree {
 public:
  OpTree();
  ~OpTree();
  OpTree(const OpTree&) = delete;
  OpTree& operator=(const OpTree&) = delete;

  /// `parent` is null at the start of a segment.
  [[nodiscard]] const KnownOp* find(const KnownOp* parent, std::span<const std::int64_t> key, std::uint64_t hash) const;
  /// How many calls of the key's operator have followed `parent`, each with other arguments.
  [[nodiscard]] static std::size_t count_alike(const KnownOp& parent, std::span<const std::int64_t> key);
  /// Gives the one that is there, where another thread was first.
  const KnownOp* add(std::unique_ptr<KnownOp> op) const;
  [[nodiscard]] Ending& ending_at(const KnownOp& op) const;

  [[nodiscard]] std::int64_t op_count() const { return op_count_; }

 private:
  [[nodiscard]] std::atomic<const KnownOp*>& list_for(const KnownOp* parent, std::uint64_t hash) const;

  mutable std::array<std::atomic<const KnownOp*>, 64> first_ops_{};
  mutable std::atomic<std::int64_t> op_count_ = 0;
  /// Guarded by `support::brief_lock` on this object.
  mutable std::deque<std::unique_ptr<KnownOp>> ops_;
  mutable std::deque<std::unique_ptr<Ending>> endings_;
};

/// The segment that ends with `last`. It has no inputs, captures or outputs yet.
ir::Recording recording_up_to(const KnownOp& last, const Extents& run);
/// The same as an open trace, whose positions are those of the extents' integers.
ir::Trace open_trace_up_to(const KnownOp& last);

}  // namespace kiln::follow
