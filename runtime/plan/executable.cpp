#include "runtime/plan/executable.h"
#include "runtime/plan/huge_pages.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <map>
#include <utility>

#include "compiler/decompose/op_table.h"
#include "compiler/lower/buffers.h"
#include "runtime/plan/tensors.h"
#include "runtime/plan/thread_limit.h"

namespace kiln::runtime {
namespace {

using BufferKind = lower::Buffer::Kind;

/// A run can be interrupted only between regions.
constexpr double kLongestRegionCycles = 1e8;
/// What a step costs beside its kernels' own work.
constexpr double kCyclesToCallAStep = 100;

std::string step_label(const ir::Trace& trace, const std::vector<std::int32_t>& origins) {
  std::string label;
  std::string_view previous;
  for (const std::int32_t origin : origins) {
    const std::string_view name = origin < 0 ? previous : decompose::table_name(trace.nodes[origin].op);
    if (name != std::exchange(previous, name)) label += (label.empty() ? "" : "+") + std::string(name);
  }
  return label.empty() ? "copy" : label;
}

}  // namespace

std::vector<Anchor> find_anchors(const ir::Recording& recording) {
  std::map<ir::ValueId, Anchor> by_value;
  const ir::Trace& trace = recording.trace;
  for (std::size_t i = 0; i < trace.inputs.size(); ++i) by_value.try_emplace(trace.inputs[i], Anchor{true, i});
  for (std::size_t i = 0; i < trace.captures.size(); ++i)
    by_value.try_emplace(trace.captures[i].value, Anchor{false, i});
  std::vector<Anchor> anchors(recording.storages.size());
  for (std::size_t i = 0; i < anchors.size(); ++i) {
    const ir::ValueId id = recording.storages[i].anchor;
    if (id < 0) continue;
    anchors[i] = by_value.at(id);
    anchors[i].byte_offset = recording.values[id].layout.offset * ir::size_of(recording.values[id].dtype);
  }
  return anchors;
}

Blueprint::Blueprint(const lower::Program& program, std::vector<codegen::MachineCode> code, const ir::Trace& trace)
    : code(std::move(code)) {
  for_each_compute_step(program,
                        [&](const lower::ComputeStep& step) { labels.push_back(step_label(trace, step.origins)); });
}

Executable::Executable(lower::Program program, std::shared_ptr<const Blueprint> blueprint,
                       const SizedRecording& recording, const std::vector<Anchor>& anchors, bool resident)
    : blueprint_(std::move(blueprint)),
      arena_bytes_(program.arena_bytes),
      local_bytes_(program.local_bytes),
      tape_bytes_(program.tape_bytes),
      resident_(resident) {
  std::vector<std::int32_t> slots;
  slots.reserve(program.buffers.size());
  bindings_.reserve(program.buffers.size());
  for (const lower::Buffer& buffer : program.buffers) {
    slots.push_back(buffer.kind == BufferKind::Output || buffer.kind == BufferKind::Aten ? slot_count_++ : -1);
    if (buffer.kind == BufferKind::Written) written_.push_back(static_cast<lower::BufferId>(bindings_.size()));
    const bool is_callers = buffer.kind == BufferKind::Source || buffer.kind == BufferKind::Written;
    bindings_.push_back({buffer, is_callers ? anchors[buffer.place] : Anchor{}, slots.back()});
  }
  for (const lower::BufferId output : program.outputs) output_slots_.push_back(slots[output]);

  double region_cycles = 0;
  const auto region_for = [&](double cycles) -> Region& {
    if (steps_.empty() || !std::holds_alternative<Region>(steps_.back()) || region_cycles > kLongestRegionCycles ||
        steps_.size() == first_backward_step_) {
      steps_.emplace_back(Region());
      region_cycles = 0;
    }
    region_cycles += cycles;
    return std::get<Region>(steps_.back());
  };
  auto label = blueprint_->labels.begin();
  const auto info_of = [&](const lower::ComputeStep& step) {
    return StepInfo{*label++, true, static_cast<double>(step.flops.fixed())};
  };
  for (lower::Step& step : program.steps) {
    if (first_backward_step_ != SIZE_MAX)
      for_each_buffer(step, [&](lower::BufferId id) { bindings_[id].is_for_backward = true; });
    if (const auto* handover = std::get_if<lower::HandoverStep>(&step)) {
      first_backward_step_ = steps_.size();
      forward_outputs_ = handover->outputs;
    } else if (auto* compute = std::get_if<lower::ComputeStep>(&step)) {
      StepInfo info = info_of(*compute);
      Region& region = region_for(compute->cycles);
      if (&step + program.final_steps == program.steps.data() + program.steps.size()) first_final_step_ = steps_.size();
      journals_.add(*compute, steps_.size() - 1, program.buffers);
      region.add(std::move(*compute), std::move(info));
    } else if (auto* loop = std::get_if<lower::LoopStep>(&step)) {
      std::vector<StepInfo> infos;
      double turn_cycles = 0;
      for (const lower::ComputeStep& inner : loop->body) {
        infos.push_back(info_of(inner));
        turn_cycles += inner.cycles + kCyclesToCallAStep;
      }
      const std::int64_t turns = loop->turns.fixed();
      const auto at_a_time = static_cast<std::int64_t>(std::max(kLongestRegionCycles / turn_cycles, 1.0));
      Region& region = turns <= at_a_time
                           ? region_for(turn_cycles * static_cast<double>(turns))
                           : std::get<LongLoop>(steps_.emplace_back(LongLoop{{}, turns, at_a_time})).region;
      region.add(std::move(*loop), std::move(infos));
    } else if (const auto* aten = std::get_if<lower::AtenStep>(&step)) {
      steps_.emplace_back(LabelledAtenStep{{*aten, recording, slots}, {recording.trace().nodes[aten->node].op}});
    } else {
      steps_.emplace_back(std::get<lower::GuardStep>(step));
    }
  }
}

void Executable::bind(const CallArguments& call, std::span<char* const> folds, char* arena, Frame& frame) const {
  frame.locals = arena + arena_bytes_;
  frame.data.resize(bindings_.size());
  frame.owners.resize(slot_count_);
  // First, since a storage that shares its memory until it is written moves now.
  for (const lower::BufferId id : written_) {
    const Anchor& anchor = bindings_[id].anchor;
    frame.data[id] = static_cast<char*>(call.tensor(anchor).mutable_data_ptr()) - anchor.byte_offset;
  }
  for (std::size_t i = 0; i < bindings_.size(); ++i) {
    const auto& [buffer, anchor, slot, is_for_backward] = bindings_[i];
    if (call.is_backward && !is_for_backward) continue;
    switch (buffer.kind) {
      case BufferKind::Source:
        if (anchor.is_input && anchor.position >= call.inputs.size()) break;
        // Only read. Asking for mutable data would look like a write to whoever watches the weight.
        frame.data[i] =
            const_cast<char*>(static_cast<const char*>(call.tensor(anchor).const_data_ptr())) - anchor.byte_offset;
        break;
      case BufferKind::Folded:
        frame.data[i] = folds[buffer.place];
        break;
      case BufferKind::Scratch:
        frame.data[i] = arena + buffer.place;
        break;
      case BufferKind::Saved:
        frame.data[i] = call.tape->memory.value().data() + buffer.place;
        break;
      case BufferKind::Local:
        frame.data[i] = frame.locals + buffer.place;
        break;
      case BufferKind::Output:
        if (is_for_backward != call.is_backward) break;
        frame.owners[slot] =
            resident_ ? allocate_resident_storage(buffer.bytes.fixed()) : allocate_storage(buffer.bytes.fixed());
        frame.data[i] = static_cast<char*>(frame.owners[slot].mutable_data());
        break;
      case BufferKind::Aten:
        if (call.is_backward && call.tape->owners[slot])
          frame.data[i] = static_cast<char*>(call.tape->owners[slot].mutable_data());
        break;
      case BufferKind::Written:
        break;
    }
  }
}

std::int64_t Executable::lay_out(const CallArguments& call, Frame& frame) const {
  frame.local_bytes = local_bytes_;
  if (local_bytes_ > 0) frame.local_threads = call.threads == 1 ? 1 : at::get_num_threads();
  return arena_bytes_ + frame.local_threads * local_bytes_;
}

void Executable::run(const CallArguments& call, std::span<char* const> folds, ArenaPool& arenas, PlanResult& result,
                     c10::function_ref<void(Outputs&)> finish) const {
  Frame frame;
  const ArenaPool::Lease arena(arenas, lay_out(call, frame));
  bind(call, folds, arena.data(), frame);
  run_steps(call, frame, result, [&] {
    Outputs outputs(output_slots_.size());
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (output_slots_[i] >= 0 && (i >= forward_outputs_) == call.is_backward)
        outputs[i] = std::move(frame.owners[output_slots_[i]]);
    }
    if (call.tape != nullptr && !std::exchange(call.tape->is_filled, true)) {
      call.tape->owners.resize(slot_count_);
      for (const Binding& binding : bindings_) {
        if (binding.is_for_backward && binding.slot >= 0)
          call.tape->owners[binding.slot] = std::move(frame.owners[binding.slot]);
      }
    }
    finish(outputs);
  });
}

Executable::Workspace Executable::make_workspace(const CallArguments& call, std::span<char* const> folds) const {
  Workspace workspace;
  workspace.arena = allocate_resident_storage(lay_out(call, workspace.frame));
  bind(call, folds, static_cast<char*>(workspace.arena.mutable_data()), workspace.frame);
  for (const std::int32_t slot : output_slots_)
    workspace.outputs.push_back(slot >= 0 ? workspace.frame.owners[slot] : c10::Storage());
  // No run then waits for the system to find a page.
  const auto touch = [](const c10::Storage& one) {
    std::fill_n(static_cast<char*>(one.mutable_data()), one.nbytes(), 0);
  };
  touch(workspace.arena);
  std::ranges::for_each(workspace.frame.owners, touch);
  return workspace;
}

bool Executable::run_in(Workspace& workspace, const CallArguments& call) const {
  PlanResult result;
  run_steps(call, workspace.frame, result, [] {});
  return result.status == PlanResult::Status::Done;
}

bool Executable::has_aten_steps() const {
  return std::ranges::any_of(steps_, [](const auto& step) { return std::holds_alternative<LabelledAtenStep>(step); });
}

void Executable::run_steps(const CallArguments& call, Frame& frame, PlanResult& result,
                           c10::function_ref<void()> finish) const {
  const auto stop = [&](bool fault, std::int32_t node) {
    result.status = fault ? PlanResult::Status::Faulted : PlanResult::Status::Missed;
    result.node = node;
  };

  std::size_t done = 0;
  auto take_back = c10::make_scope_exit([&] { journals_.take_back(frame, done); });
  const std::size_t boundary = std::min(first_backward_step_, steps_.size());
  for (const auto& step : call.is_backward ? std::span(steps_).subspan(boundary) : std::span(steps_).first(boundary)) {
    if (call.between_steps && done > 0 && done < first_final_step_) call.between_steps();
    if (const auto* region = std::get_if<Region>(&step)) {
      region->run(frame, blueprint_->code, call.threads);
    } else if (const auto* loop = std::get_if<LongLoop>(&step)) {
      for (std::int64_t turn = 0; turn < loop->turns; turn += loop->turns_at_a_time) {
        if (call.between_steps && turn > 0) call.between_steps();
        loop->region.run(frame, blueprint_->code, call.threads, {turn, turn + loop->turns_at_a_time});
      }
    } else if (const auto* aten = std::get_if<LabelledAtenStep>(&step)) {
      const ThreadLimit limit(call.threads);
      Stopwatch watch(StepProfiler::current());
      if (!aten->runner.run(frame)) return stop(false, aten->runner.node());
      watch.lap(aten->info);
    } else if (const auto& [guard, condition] = std::get<lower::GuardStep>(step); *frame.data[condition] == 0) {
      return stop(guard.fault, guard.node);
    }
    ++done;
  }
  finish();
  take_back.release();
}

}  // namespace kiln::runtime
