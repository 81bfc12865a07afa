#include "compiler/lower/buffers.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <utility>

#include "compiler/ir/overloaded.h"

namespace kiln::lower {
namespace {

/// Calls `visit(BufferId&)` for each buffer that a step reads or writes.
template <typename Visit>
void for_each_buffer(Step& any, const Visit& visit) {
  const ir::Overloaded in_part{
      [&](KernelCall& call) {
        for (auto& argument : call.arguments) visit(argument.buffer);
      },
      [&](Fill& fill) { visit(fill.buffer); },
      [&](Copy& copy) {
        visit(copy.to);
        visit(copy.from);
      },
  };
  const auto in_step = [&](ComputeStep& step) {
    if (step.condition >= 0) visit(step.condition);
    if (step.needed_tasks >= 0) visit(step.needed_tasks);
    for (auto& part : step.parts) std::visit(in_part, part);
  };
  std::visit(ir::Overloaded{
                 in_step,
                 [&](LoopStep& loop) { std::ranges::for_each(loop.body, in_step); },
                 [&](AtenStep& step) {
                   for (auto& operand : step.operands) visit(operand.second);
                   for (auto& result : step.results) visit(result.second);
                 },
                 [&](GuardStep& step) { visit(step.condition); },
             },
             any);
}

/// Null unless the step is one copy.
const Copy* only_copy(const Step& any) {
  const auto* step = std::get_if<ComputeStep>(&any);
  return step != nullptr && step->parts.size() == 1 ? std::get_if<Copy>(step->parts.data()) : nullptr;
}

/// The sizes in bytes of a scatter's journal.
std::array<Size, 2> journal_bytes(const Kernel& kernel) {
  Size entries = 1;
  for (const Level& level : kernel.nest) entries *= kernel.loops[level.loop].extent;
  return {entries * size_of(ir::DType::Int64), entries * size_of(kernel.body[kernel.value].dtype)};
}

void keep_journal(Program& program, KernelCall& call) {
  Kernel& kernel = program.kernels[call.kernel];
  kernel.journal.parameter = std::ssize(call.arguments);
  for (const Size bytes : journal_bytes(kernel)) {
    call.arguments.push_back({static_cast<BufferId>(program.buffers.size()), 0});
    program.buffers.push_back({Buffer::Kind::Scratch, bytes});
  }
  call.sizes = variable_sizes(kernel);
  call.keeps_journal = true;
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

void elide_copies(Program& program) {
  const std::vector<std::size_t> last_uses = find_last_uses(program);
  std::vector<BufferId> merged(program.buffers.size());
  std::iota(merged.begin(), merged.end(), 0);
  std::vector<Step> kept;
  for (std::size_t i = 0; i < program.steps.size(); ++i) {
    const Copy* copy = only_copy(program.steps[i]);
    if (copy != nullptr && last_uses[copy->from] == i) {
      Buffer& from = program.buffers[merged[copy->from]];
      if (from.kind == Buffer::Kind::Scratch || from.kind == Buffer::Kind::Aten) {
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

void write_in_place(Program& program, std::span<const ir::StorageId> output_storages) {
  const std::vector<std::size_t> last_uses = find_last_uses(program);
  // Only scatters and ATen steps write over a copy.
  std::vector<std::vector<KernelCall*>> writers(program.buffers.size());
  for_each_kernel_call(program, [&](KernelCall& call) { writers[call.arguments.front().buffer].push_back(&call); });
  std::vector<bool> may_be_written_by_aten(program.buffers.size());
  for (Step& step : program.steps) {
    if (const auto* aten = std::get_if<AtenStep>(&step); aten != nullptr && aten->writes_operands)
      for_each_buffer(step, [&](BufferId buffer) { may_be_written_by_aten[buffer] = true; });
  }

  for (std::size_t i = 0; i < program.steps.size(); ++i) {
    const Copy* copy = only_copy(program.steps[i]);
    if (copy == nullptr || last_uses[copy->from] != i || may_be_written_by_aten[copy->to]) continue;
    const Buffer source = program.buffers[copy->from];
    const auto output = std::ranges::find(output_storages, source.place);
    if (source.kind != Buffer::Kind::Source || output == output_storages.end() ||
        program.outputs[output - output_storages.begin()] != copy->to) {
      continue;
    }
    Size journals = 0;
    for (const KernelCall* call : writers[copy->to]) {
      for (const Size bytes : journal_bytes(program.kernels[call->kernel])) journals += bytes;
    }
    // The other way copies the storage twice.
    if (journals.typical() > 2 * source.bytes.typical()) continue;
    for (KernelCall* call : writers[copy->to]) keep_journal(program, *call);
    program.buffers[copy->to] = {Buffer::Kind::Written, source.bytes, source.place};
  }
  std::erase_if(program.steps, [&](const Step& step) {
    const Copy* copy = only_copy(step);
    return copy != nullptr && program.buffers[copy->to].kind == Buffer::Kind::Written;
  });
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
  program.local_bytes = 0;
  for (std::size_t i = 0; i < program.steps.size(); ++i) {
    if (auto* step = std::get_if<AtenStep>(&program.steps[i])) step->released = std::exchange(dead_tensors, {});
    std::int64_t local_bytes = 0;
    for_each_buffer(program.steps[i], [&](BufferId id) {
      if (std::exchange(life[id], Life::Live) != Life::Unborn) return;
      if (program.buffers[id].kind == Buffer::Kind::Local)
        program.buffers[id].place = std::exchange(local_bytes, local_bytes + room(id));
      program.local_bytes = std::max(program.local_bytes, local_bytes);
      if (program.buffers[id].kind == Buffer::Kind::Scratch) program.buffers[id].place = arena.take(room(id));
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
