#include "compiler/decompose/packed_sequences.h"

namespace kiln::decompose {
namespace {

Value batch_sizes_of(const OpCall& call) {
  const Value sizes = call.tensor("batch_sizes");
  // Eager reads them from memory as if they were contiguous.
  support_only(sizes.dtype() == DType::Int64 && sizes.rank() == 1 && sizes.layout().is_row_major());
  return sizes;
}

Value lengths_of(Value batch_sizes, Size batch) {
  const Value runs = less(unsqueeze(iota(batch_sizes.graph(), {batch}), 1), batch_sizes);
  return stored(reshape(reduce(ScalarOp::Add, cast(runs, DType::Int64), {1}), {batch}));
}

/// A binary search. An index past the end of `starts` reads its last element, which is above every row.
Value step_of_each_row(Value starts, Size rows) {
  // Where the count of steps varies, this many cost little, and spare nearly every call another plan.
  constexpr std::int64_t kUsualReach = 1 << 16;
  const Size steps = starts.count() - 1;
  std::int64_t reach = steps.is_constant() ? 1 : kUsualReach;
  while (reach < steps) reach *= 2;
  const Value row = iota(starts.graph(), {rows});
  Value step = like(row, std::int64_t{0});
  for (std::int64_t stride = reach / 2; stride > 0; stride /= 2) {
    const Value further = step + stride;
    step = where(less_equal(index_select(starts, 0, further), row), further, step);
  }
  return stored(step);
}

}  // namespace

PackedSequences::PackedSequences(OpCall& call, Size rows, Size batch)
    : batch_sizes_(batch_sizes_of(call)),
      starts_(pad(prefix(ScalarOp::Add, batch_sizes_, 0), {1}, {0}, std::int64_t{0})),
      lengths_(lengths_of(batch_sizes_, batch)),
      steps_(step_of_each_row(starts_, rows)) {
  const Size steps = batch_sizes_.count();
  const Value before = index_select(batch_sizes_, 0, iota(call.graph(), {steps}) - 1);
  call.require(less(0, batch_sizes_) & less_equal(batch_sizes_, before) & equal(select(batch_sizes_, 0, 0), batch) &
               equal(select(starts_, 0, steps), rows));
}

Value PackedSequences::rows_by_step(bool backwards) const {
  const Sizes shape{batch_sizes_.count(), lengths_.count()};
  const Value step = index_along(starts_.graph(), shape, 0);
  return gather(starts_, {0}, {backwards ? lengths_ - 1 - step : step}, shape, {-1, -1}) +
         index_along(starts_.graph(), shape, 1);
}

Value PackedSequences::after_each_row(Value states, bool backwards) const {
  const Value sequence = iota(steps_.graph(), steps_.shape()) - index_select(starts_, 0, steps_);
  const Value turns = backwards ? index_select(lengths_, 0, sequence) - steps_ : steps_ + 1;
  return gather(states, {0, 1}, {unsqueeze(turns, 1), unsqueeze(sequence, 1)}, {steps_.count(), states.size(2)},
                {-1, 2});
}

Value PackedSequences::after_each_sequence(Value states) const {
  return gather(states, {0}, {unsqueeze(lengths_, 1)}, {states.shape().begin() + 1, states.shape().end()}, {1, 2, 3});
}

}  // namespace kiln::decompose
