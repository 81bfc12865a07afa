#include "compiler/ir/loops.h"
#include "compiler/passes/layers.h"

namespace kiln::passes {
namespace {

/// How a time step falls into tasks, each of which takes one block of the batch's rows and one group of hidden units
/// from their product through their cell. A step then has one barrier, and a thread's share of the weights stays in its
/// cache.
class StepTasks {
 public:
  StepTasks(Size batch, Size width, bool is_ragged, DType dtype, const Tuning& tuning) : rows_(batch), units_(width) {
    constexpr std::int64_t kLargeBatch = 64;
    constexpr std::int64_t kEnoughGroups = 4;
    constexpr std::int64_t kTileRows = 6;
    const std::int64_t lanes = tuning.target.lanes(dtype);
    const std::int64_t units = width.typical() >= kEnoughGroups * 4 * lanes ? 4 * lanes : 2 * lanes;
    // A large batch shares out better by rows, which its kernels do by themselves.
    const bool is_large = batch.typical() >= kLargeBatch;
    if ((is_ragged || tuning.batch_varies || !is_large) && width % units == 0) {
      units_ = units;
      groups_ = width / units;
    }
    // Blocks are there to be skipped once their sequences have ended.
    if (is_ragged && !generally_at_most(batch, kTileRows)) {
      rows_ = is_large ? 2 * kTileRows : kTileRows;
      blocks_ = ceil_div(batch, rows_);
    }
  }

  [[nodiscard]] Size count() const { return blocks_ * groups_; }

  /// How many of the first tasks cover the first `rows` rows.
  [[nodiscard]] Value covering(Value rows) const { return (rows + (rows_ - 1)) / rows_ * groups_; }

  /// Repeats the batch's last row, along dimension 1, so as to fill the last block.
  [[nodiscard]] Value padded(Value x) const {
    return x.size(1) == blocks_ * rows_ ? x : index_select(x, 1, iota(x.graph(), {blocks_ * rows_}));
  }

  /// From [batch, gates * width] to [tasks, rows, gates * units].
  [[nodiscard]] Value by_task(Value x) const { return in_groups(x, blocks_); }
  /// From [depth, gates * width] to [groups, depth, gates * units].
  [[nodiscard]] Value by_group(Value x) const { return in_groups(x, 1); }

  /// From [groups, ...] to [tasks, ...].
  [[nodiscard]] Value for_each_block(Value x) const {
    return reshape(broadcast_to(x, {blocks_, groups_, x.size(1), x.size(2)}), {count(), x.size(1), x.size(2)});
  }

  /// From [tasks, rows, units] to [tasks, rows, width], in which each task has all the units of its rows.
  [[nodiscard]] Value whole_rows(Value x) const {
    const Value joined =
        reshape(transpose(reshape(x, {blocks_, groups_, rows_, units_}), 1, 2), {blocks_, 1, rows_, width()});
    return reshape(broadcast_to(joined, {blocks_, groups_, rows_, width()}), {count(), rows_, width()});
  }

  /// From [parts, batch, width] to [tasks, parts, rows, units].
  [[nodiscard]] Value split_state(Value x) const {
    return reshape(permute(reshape(x, {x.size(0), blocks_, rows_, groups_, units_}), {1, 3, 0, 2, 4}),
                   {count(), x.size(0), rows_, units_});
  }

  /// The reverse, for each of several states.
  [[nodiscard]] Value join_states(Value x) const {
    const Value apart = reshape(x, {x.size(0), blocks_, groups_, x.size(2), rows_, units_});
    return reshape(permute(apart, {0, 3, 1, 4, 2, 5}), {x.size(0), x.size(2), blocks_ * rows_, width()});
  }

 private:
  [[nodiscard]] Size width() const { return groups_ * units_; }

  [[nodiscard]] Value in_groups(Value x, Size blocks) const {
    const Size rows = x.size(0) / blocks;
    const Size gates = x.size(1) / width();
    return reshape(permute(reshape(x, {blocks, rows, gates, groups_, units_}), {0, 3, 1, 2, 4}),
                   {blocks * groups_, rows, gates * units_});
  }

  Size blocks_ = 1;
  Size rows_;
  Size groups_ = 1;
  Size units_;
};

}  // namespace

Value expand(const ir::Recurrence& op, const Sizes& shape, const std::vector<Value>& operands, const Tuning& tuning) {
  const Value from_inputs = operands[1];
  const bool is_ragged = operands.size() > 4;
  const StepTasks tasks(shape[2], shape[3], is_ragged, from_inputs.dtype(), tuning);
  const std::optional<Value> needed = is_ragged ? std::optional(tasks.covering(operands[5])) : std::nullopt;
  const Value by_step = is_ragged ? tasks.padded(operands[4]) : from_inputs;

  const Value state = carry(tasks.split_state(tasks.padded(operands[0])), shape[0] - 1);
  const Value given = at_turn(state, by_step, op.backwards);
  std::vector<Value> parts;
  for (std::int64_t part = 0; part < shape[1]; ++part) parts.push_back(select(state, 1, part));

  const ir::StripScope strip(state.graph(), tasks.count() == 1 ? std::nullopt : std::optional(tasks.count()));
  const Value from_input = tasks.by_task(is_ragged ? index_select(from_inputs, 0, given) : given);
  const Value from_hidden = matmul(tasks.whole_rows(parts[0]), tasks.by_group(transpose(operands[2], 0, 1))) +
                            tasks.for_each_block(tasks.by_group(unsqueeze(operands[3], 0)));
  return slice(tasks.join_states(scan(state, op.cell(from_input, from_hidden, parts), needed)), 2, 0, shape[2]);
}

}  // namespace kiln::passes
