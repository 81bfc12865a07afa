#include "compiler/lower/buffers.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

namespace kiln::lower {
namespace {

/// Hands out the smallest gap that fits, and grows only where there is none.
class ArenaPlanner {
 public:
  std::int64_t take(std::int64_t bytes) {
    auto best = gaps_.end();
    for (auto gap = gaps_.begin(); gap != gaps_.end(); ++gap) {
      if (gap->second >= bytes && (best == gaps_.end() || gap->second < best->second)) best = gap;
    }
    if (best == gaps_.end() && !gaps_.empty() && gaps_.rbegin()->first + gaps_.rbegin()->second == size_) --best;
    std::int64_t offset = size_;
    if (best != gaps_.end()) {
      offset = best->first;
      if (best->second > bytes) gaps_[offset + bytes] = best->second - bytes;
      gaps_.erase(best);
    }
    size_ = std::max(size_, offset + bytes);
    return offset;
  }

  void give_back(std::int64_t offset, std::int64_t bytes) {
    if (const auto after = gaps_.find(offset + bytes); after != gaps_.end()) {
      bytes += after->second;
      gaps_.erase(after);
    }
    const auto before = std::make_reverse_iterator(gaps_.lower_bound(offset));
    if (before != gaps_.rend() && before->first + before->second == offset) {
      before->second += bytes;
    } else {
      gaps_[offset] = bytes;
    }
  }

  [[nodiscard]] std::int64_t size() const { return size_; }

 private:
  std::map<std::int64_t, std::int64_t> gaps_;
  std::int64_t size_ = 0;
};

}  // namespace

double cycles_to_copy(Size bytes) {
  constexpr double kBytesCopiedPerCycle = 16;
  return static_cast<double>(bytes.typical()) / kBytesCopiedPerCycle;
}

ComputeStep copy_step(const Program& program, BufferId to, BufferId from) {
  const Size bytes = program.buffers[to].bytes;
  return {{Copy{to, from, bytes}}, cycles_to_copy(bytes), bytes};
}

const Copy* only_copy(const Step& any) {
  const auto* step = std::get_if<ComputeStep>(&any);
  return step != nullptr && step->parts.size() == 1 ? std::get_if<Copy>(step->parts.data()) : nullptr;
}

std::vector<std::size_t> find_last_uses(Program& program) {
  std::vector<std::size_t> last(program.buffers.size());
  for (std::size_t i = 0; i < program.steps.size(); ++i) {
    for_each_buffer(program.steps[i], [&](BufferId buffer) { last[buffer] = i; });
  }
  for (const BufferId output : program.outputs) last[output] = program.steps.size();
  for_each_kernel_call(program, [&](const KernelCall& call) {
    for (const auto& argument : std::span(call.arguments).last(call.keeps_journal ? 2 : 0))
      last[argument.buffer] = program.steps.size();
  });
  return last;
}

bool save_for_backward(Program& program) {
  const auto is_handover = [](const Step& step) { return std::holds_alternative<HandoverStep>(step); };
  const auto handover = std::ranges::find_if(program.steps, is_handover);
  if (handover == program.steps.end()) return false;
  const std::vector<ir::StorageId>& held = std::get<HandoverStep>(*handover).handover.held;
  std::vector<bool> is_early(program.buffers.size());
  for (Step& step : std::span(program.steps.begin(), handover))
    for_each_buffer(step, [&](BufferId id) { is_early[id] = true; });

  std::map<BufferId, BufferId> copies;
  const auto save = [&](BufferId& id) {
    Buffer& buffer = program.buffers[id];
    if (buffer.kind == Buffer::Kind::Scratch && is_early[id]) buffer.kind = Buffer::Kind::Saved;
    if (buffer.kind != Buffer::Kind::Source || std::ranges::count(held, buffer.place) != 0) return;
    const auto [copy, is_new] = copies.try_emplace(id, static_cast<BufferId>(program.buffers.size()));
    if (is_new) program.buffers.push_back({Buffer::Kind::Saved, buffer.bytes});
    id = copy->second;
  };
  for (Step& step : std::span(handover, program.steps.end())) for_each_buffer(step, save);

  std::vector<Step> copying;
  copying.reserve(copies.size());
  for (const auto& [from, to] : copies) copying.emplace_back(copy_step(program, to, from));
  program.steps.insert(handover, copying.begin(), copying.end());
  return true;
}

void elide_copies(Program& program) {
  const std::vector<std::size_t> last_uses = find_last_uses(program);
  std::vector<BufferId> merged(program.buffers.size());
  std::iota(merged.begin(), merged.end(), 0);
  std::vector<Step> kept;
  // What ATen made in a forward pass must last through any number of backward passes.
  std::vector<bool> is_saved(program.buffers.size());
  for (std::size_t i = 0; i < program.steps.size(); ++i) {
    if (std::holds_alternative<HandoverStep>(program.steps[i])) {
      for (Step& early : kept) for_each_buffer(early, [&](BufferId buffer) { is_saved[buffer] = true; });
    }
    const Copy* copy = only_copy(program.steps[i]);
    if (copy != nullptr && last_uses[copy->from] == i && !is_saved[merged[copy->from]]) {
      Buffer& from = program.buffers[merged[copy->from]];
      const bool fills_tape = program.buffers[copy->to].kind == Buffer::Kind::Saved;
      if (from.kind == Buffer::Kind::Scratch || (from.kind == Buffer::Kind::Aten && !fills_tape)) {
        if (from.kind == Buffer::Kind::Scratch) from.kind = program.buffers[copy->to].kind;
        merged[copy->to] = merged[copy->from];
        program.buffers[copy->to] = {};
        continue;
      }
    }
    kept.push_back(std::move(program.steps[i]));
    for_each_buffer(kept.back(), [&](BufferId& buffer) { buffer = merged[buffer]; });
  }
  program.steps = std::move(kept);
  for (BufferId& output : program.outputs) output = merged[output];
}

void reuse_buffers(Program& program) {
  const std::vector<std::size_t> last_uses = find_last_uses(program);
  const auto room = [&](BufferId id) {
    return ir::round_up(std::max<std::int64_t>(program.buffers[id].bytes.example(), 1), ir::kCacheLineBytes);
  };
  enum class Life : std::uint8_t { Unborn, Live, Dead };
  std::vector<Life> life(program.buffers.size(), Life::Unborn);
  std::vector<BufferId> dead_tensors;
  ArenaPlanner arena;
  program.local_bytes = program.tape_bytes = 0;
  for (std::size_t i = 0; i < program.steps.size(); ++i) {
    if (auto* step = std::get_if<AtenStep>(&program.steps[i])) step->released = std::exchange(dead_tensors, {});
    std::int64_t local_bytes = 0;
    for_each_buffer(program.steps[i], [&](BufferId id) {
      if (std::exchange(life[id], Life::Live) != Life::Unborn) return;
      if (program.buffers[id].kind == Buffer::Kind::Local)
        program.buffers[id].place = std::exchange(local_bytes, local_bytes + room(id));
      program.local_bytes = std::max(program.local_bytes, local_bytes);
      if (program.buffers[id].kind == Buffer::Kind::Scratch) program.buffers[id].place = arena.take(room(id));
      if (program.buffers[id].kind == Buffer::Kind::Saved)
        program.buffers[id].place = std::exchange(program.tape_bytes, program.tape_bytes + room(id));
    });
    for_each_buffer(program.steps[i], [&](BufferId id) {
      if (last_uses[id] != i || std::exchange(life[id], Life::Dead) == Life::Dead) return;
      if (program.buffers[id].kind == Buffer::Kind::Scratch) arena.give_back(program.buffers[id].place, room(id));
      if (program.buffers[id].kind == Buffer::Kind::Aten) dead_tensors.push_back(id);
    });
  }
  program.arena_bytes = arena.size();
}

}  // namespace kiln::lower
