#include "compiler/lower/in_place.h"

#include <algorithm>
#include <array>
#include <map>

#include "compiler/lower/buffers.h"

namespace kiln::lower {
namespace {

/// How much other work may lie past the point of no return, where Ctrl-C has to wait.
constexpr double kMostFinalCycles = 1e8;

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

/// Whether each element of `buffer` that the call loads is the one that it then stores in its own buffer, and only
/// once.
bool reads_only_what_it_replaces(const Program& program, const KernelCall& call, BufferId buffer) {
  const Kernel& kernel = program.kernels[call.kernel];
  const auto is_harmless = [&](const Instr& instr) {
    if (instr.kind != Instr::Kind::Load || call.arguments[instr.number].buffer != buffer) return true;
    return std::ranges::none_of(kernel.loops, &Loop::may_repeat_rows) && instr.index == kernel.destination &&
           instr.dtype == kernel.body[kernel.value].dtype &&
           call.arguments[instr.number].byte_offset == call.arguments.front().byte_offset;
  };
  return kernel.ordered == 0 && std::ranges::all_of(kernel.body, is_harmless);
}

/// The step's one kernel, if it writes every byte of its buffer.
const KernelCall* whole_writer(const Program& program, const ComputeStep& step) {
  const auto* call = step.parts.size() == 1 ? std::get_if<KernelCall>(step.parts.data()) : nullptr;
  if (call == nullptr || step.is_strip || step.condition >= 0) return nullptr;
  const Kernel& kernel = program.kernels[call->kernel];
  const LoopSet stored = kernel.loops_of(kernel.destination);
  Size bytes = size_of(kernel.body[kernel.value].dtype);
  for (LoopId loop = 0; loop < std::ssize(kernel.loops); ++loop) {
    if ((stored & loop_bit(loop)) != 0) bytes *= kernel.loops[loop].extent;
  }
  return bytes == program.buffers[call->arguments.front().buffer].bytes ? call : nullptr;
}

}  // namespace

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

void overwrite_at_the_end(Program& program, std::span<const ir::StorageId> output_storages) {
  const std::vector<std::size_t> last_uses = find_last_uses(program);
  std::vector<std::size_t> first_uses(program.buffers.size());
  for (std::size_t i = program.steps.size(); i-- > 0;)
    for_each_buffer(program.steps[i], [&](BufferId buffer) { first_uses[buffer] = i; });
  std::vector<int> writers(program.buffers.size());
  for_each_kernel_call(program, [&](const KernelCall& call) { ++writers[call.arguments.front().buffer]; });

  // For each output that is a storage of the caller's, the buffer of that storage as the call begins.
  std::map<BufferId, BufferId> old_contents;
  for (BufferId id = 0; id < std::ssize(program.buffers); ++id) {
    const auto output = std::ranges::find(output_storages, program.buffers[id].place);
    if (program.buffers[id].kind == Buffer::Kind::Source && output != output_storages.end())
      old_contents[program.outputs[output - output_storages.begin()]] = id;
  }

  double other_cycles = 0;
  for (std::size_t i = program.steps.size(); i-- > 0 && other_cycles < kMostFinalCycles;) {
    const auto* step = std::get_if<ComputeStep>(&program.steps[i]);
    if (step == nullptr) return;
    const KernelCall* call = whole_writer(program, *step);
    const auto found = call != nullptr ? old_contents.find(call->arguments.front().buffer) : old_contents.end();
    const auto may_overwrite = [&](BufferId fresh, BufferId old) {
      return program.buffers[fresh].kind == Buffer::Kind::Output && first_uses[fresh] == i && writers[fresh] == 1 &&
             last_uses[old] <= i && reads_only_what_it_replaces(program, *call, old);
    };
    if (found == old_contents.end() || !may_overwrite(found->first, found->second)) {
      other_cycles += step->cycles;
      continue;
    }
    const Buffer& old = program.buffers[found->second];
    program.buffers[found->first] = {Buffer::Kind::Written, old.bytes, old.place};
    program.final_steps = program.steps.size() - i;
  }
}

}  // namespace kiln::lower
