#include "runtime/follow/op_tree.h"

#include <algorithm>

#include "compiler/ir/open_sizes.h"
#include "runtime/follow/ending.h"
#include "runtime/support/fork_safety.h"

namespace kiln::follow {
namespace {

/// Compiling a longer run of ops once for each way on from it would cost more than storing its results does.
constexpr std::int64_t kLongestToRepeat = 32;

std::vector<const KnownOp*> ops_up_to(const KnownOp& last) {
  std::vector<const KnownOp*> ops;
  for (const KnownOp* op = &last; op != nullptr; op = op->parent) ops.push_back(op);
  std::ranges::reverse(ops);
  return ops;
}

}  // namespace

OpTree::OpTree() = default;

OpTree::~OpTree() = default;

std::atomic<const KnownOp*>& OpTree::list_for(const KnownOp* parent, std::uint64_t hash) const {
  return parent != nullptr ? parent->first_child : first_ops_[(hash >> 32) % first_ops_.size()];
}

const KnownOp* OpTree::find(const KnownOp* parent, std::span<const std::int64_t> key, std::uint64_t hash) const {
  const KnownOp* op = list_for(parent, hash).load(std::memory_order_acquire);
  while (op != nullptr && (op->hash != hash || !std::ranges::equal(op->key, key))) op = op->sibling;
  return op;
}

std::size_t OpTree::count_alike(const KnownOp& parent, std::span<const std::int64_t> key) {
  std::size_t count = 0;
  for (const KnownOp* op = parent.first_child; op != nullptr; op = op->sibling) count += op->key[0] == key[0] ? 1 : 0;
  return count;
}

const KnownOp* OpTree::add(std::unique_ptr<KnownOp> op) const {
  const auto lock = support::brief_lock(this);
  if (const KnownOp* known = find(op->parent, op->key, op->hash)) return known;
  std::atomic<const KnownOp*>& list = list_for(op->parent, op->hash);
  op->sibling = list;
  for (const KnownOp* other = list; other != nullptr && op->depth > kLongestToRepeat; other = other->sibling) {
    if (!op->runs_at_once && !other->runs_at_once) op->parent->forks = true;
  }
  list = ops_.emplace_back(std::move(op)).get();
  ++op_count_;
  return list;
}

Ending& OpTree::ending_at(const KnownOp& op) const {
  if (op.ending == nullptr) {
    const auto lock = support::brief_lock(this);
    if (op.ending == nullptr) op.ending = endings_.emplace_back(std::make_unique<Ending>()).get();
  }
  return *op.ending;
}

ir::Recording recording_up_to(const KnownOp& last, const Extents& run) {
  ir::Recording recording;
  for (const KnownOp* op : ops_up_to(last)) {
    recording.trace.nodes.push_back(ir::specialize(op->node, run.integers).value_or(op->node));
    recording.nodes.push_back(op->observed);
    recording.storages.insert(recording.storages.end(), op->storages.begin(), op->storages.end());
    for (const KnownValue& known : op->values) {
      const ir::ObservedValue& value = recording.values.emplace_back(known.observed_in(run));
      std::int64_t& bytes = recording.storages[value.storage].bytes;
      bytes = std::max(bytes, value.layout.end() * ir::size_of(value.dtype));
    }
  }
  recording.trace.value_count = static_cast<ir::ValueId>(recording.values.size());
  return recording;
}

ir::Trace open_trace_up_to(const KnownOp& last) {
  ir::Trace trace;
  for (const KnownOp* op : ops_up_to(last)) {
    trace.nodes.push_back(op->node);
    for (const KnownValue& value : op->values) {
      std::vector<ir::Expression>& sizes = trace.sizes.emplace_back();
      for (std::size_t d = 0; d < value.rank; ++d)
        sizes.push_back({ir::Expression::Kind::Symbol, static_cast<std::int64_t>(value.first_size + d)});
    }
  }
  trace.value_count = static_cast<ir::ValueId>(trace.sizes.size());
  return trace;
}

}  // namespace kiln::follow
