#include "runtime/plan/region.h"

#include <ATen/Parallel.h>

#include <omp.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#include "compiler/ir/overloaded.h"
#include "runtime/plan/teamwork.h"

namespace kiln::runtime {
namespace {

/// Sharing a step costs two barriers and some cache lines that change cores. Waking the pool costs far more.
constexpr double kCyclesWorthABarrier = 2'500;
constexpr double kCyclesWorthAThread = 15'000;
/// A step without products mostly moves memory, and another core gains little on what lies in the caller's cache.
constexpr double kWorthOfStreaming = 0.25;
/// A thread's part of a step is cut into chunks at least this long, which a thread that has finished can take over.
constexpr double kCyclesInAChunk = 8'000;
constexpr double kMostChunks = 32;

/// One thread's part of some work.
struct Share {
  std::int64_t index = 0;
  std::int64_t of = 1;

  [[nodiscard]] std::int64_t begin(std::int64_t count) const { return of == 1 ? 0 : (count * index + of - 1) / of; }
  [[nodiscard]] std::int64_t end(std::int64_t count) const {
    return of == 1 ? count : Share{index + 1, of}.begin(count);
  }
};

template <typename T>
void fill_runs(const lower::Fill& fill, char* data, Share share) {
  const T value = std::visit([](auto number) { return static_cast<T>(number); }, fill.value);
  const auto numbers = [](const ir::Sizes& of) {
    return std::array{of[0].example(), of[1].example(), of[2].example()};
  };
  const auto sizes = numbers(fill.layout.sizes);
  const auto strides = numbers(fill.layout.strides);
  const std::int64_t runs = sizes[0] * sizes[1];
  for (std::int64_t run = share.begin(runs), end = share.end(runs); run < end; ++run) {
    T* first = reinterpret_cast<T*>(data) + fill.layout.offset.example() + run / sizes[1] * strides[0] +
               run % sizes[1] * strides[1];
    if (value == 0 && !std::signbit(static_cast<double>(value))) {
      std::memset(first, 0, sizes[2] * sizeof(T));
    } else {
      std::fill_n(first, sizes[2], value);
    }
  }
}

void run_fill(const lower::Fill& fill, char* data, Share share) {
  switch (fill.dtype) {
    case ir::DType::Float32:
      return fill_runs<float>(fill, data, share);
    case ir::DType::Float64:
      return fill_runs<double>(fill, data, share);
    case ir::DType::Int64:
      return fill_runs<std::int64_t>(fill, data, share);
    case ir::DType::Int32:
      return fill_runs<std::int32_t>(fill, data, share);
    case ir::DType::Int16:
    case ir::DType::Float16:
    case ir::DType::BFloat16:
      return fill_runs<std::int16_t>(fill, data, share);
    default:
      return fill_runs<std::uint8_t>(fill, data, share);
  }
}

void run_kernel(const lower::KernelCall& call, const Frame& frame, std::span<const codegen::MachineCode> code,
                std::int64_t begin, std::int64_t end, std::int64_t turn, std::int64_t thread) {
  c10::SmallVector<codegen::Parameter, 256> parameters;
  for (const auto& argument : call.arguments) {
    char* data = frame.data[argument.buffer];
    if (thread > 0 && data >= frame.locals && data < frame.locals + frame.local_bytes)
      data += thread * frame.local_bytes;
    parameters.push_back({.buffer = data + argument.byte_offset.example() + turn * argument.bytes_per_turn.example()});
  }
  for (const ir::Size size : call.sizes) parameters.push_back({.size = size.example()});
  for (const std::int64_t bits : call.numbers) parameters.push_back({.size = bits});
  (*code[call.kernel])(parameters.data(), begin, end);
}

void run_share(const lower::ComputeStep& step, const Frame& frame, std::span<const codegen::MachineCode> code,
               Share share, bool backwards, std::int64_t turn, std::int64_t thread = 0) {
  // Read only by a thread that holds a part of the step: once the step is over, the buffer may hold something else.
  if (step.condition >= 0 && *frame.data[step.condition] == 0) return;
  if (step.is_strip) {
    std::int64_t tasks = std::get<lower::KernelCall>(step.parts.front()).tasks.example();
    if (step.needed_tasks >= 0)
      tasks = std::clamp<std::int64_t>(reinterpret_cast<const std::int64_t*>(frame.data[step.needed_tasks])[turn], 0,
                                       tasks);
    const std::int64_t begin = share.begin(tasks);
    const std::int64_t end = share.end(tasks);
    for (std::int64_t done = 0; done < end - begin; ++done) {
      const std::int64_t task = backwards ? end - 1 - done : begin + done;
      for (const auto& part : step.parts)
        run_kernel(std::get<lower::KernelCall>(part), frame, code, task, task + 1, turn, thread);
    }
    return;
  }
  const ir::Overloaded run_part{
      [&](const lower::KernelCall& call) {
        const std::int64_t begin = share.begin(call.tasks.example());
        const std::int64_t end = share.end(call.tasks.example());
        if (begin < end) run_kernel(call, frame, code, begin, end, turn, 0);
      },
      [&](const lower::Fill& fill) { run_fill(fill, frame.data[fill.buffer], share); },
      [&](const lower::Copy& copy) {
        const std::int64_t begin = share.begin(copy.bytes.example());
        const std::int64_t end = share.end(copy.bytes.example());
        if (begin < end) std::memcpy(frame.data[copy.to] + begin, frame.data[copy.from] + begin, end - begin);
      },
  };
  for (const auto& part : step.parts) std::visit(run_part, part);
}

}  // namespace

void Region::add(lower::ComputeStep step, StepInfo info) {
  const bool has_tasks = std::ranges::any_of(step.parts, [](const auto& part) {
    const auto* call = std::get_if<lower::KernelCall>(&part);
    return call == nullptr || call->tasks > 1;
  });
  const bool is_shared = has_tasks && step.cycles >= kCyclesWorthABarrier;
  if (is_shared) shared_cycles_ += step.flops == 0 ? step.cycles * kWorthOfStreaming : step.cycles;
  // Strips in a row go to and fro, so that each starts on what the cache still holds.
  const auto is_major = [](const Step& one) { return one.work.is_strip || (one.is_shared && one.work.condition < 0); };
  const auto before = std::ranges::find_if(steps_.rbegin(), steps_.rend(), is_major);
  const bool runs_backwards =
      step.is_strip && before != steps_.rend() && before->work.is_strip && !before->runs_backwards;
  has_conditions_ |= step.condition >= 0;
  steps_.push_back({std::move(step), std::move(info), is_shared, runs_backwards});
}

void Region::add(lower::LoopStep loop, std::vector<StepInfo> infos) {
  const double before = std::exchange(shared_cycles_, 0);
  for (std::size_t i = 0; i < loop.body.size(); ++i) add(std::move(loop.body[i]), std::move(infos[i]));
  shared_cycles_ = before + shared_cycles_ * static_cast<double>(loop.turns.fixed());
  steps_.back().loop_steps = loop.body.size();
  steps_.back().loop_turns = loop.turns.fixed();
}

Region::Position Region::after(Position position, std::int64_t end_turn) const {
  const Step& step = steps_[position.step];
  if (step.loop_steps == 0) return {position.step + 1, position.turn};
  if (position.turn + 1 >= std::min(step.loop_turns, end_turn)) return {position.step + 1, 0};
  return {position.step + 1 - step.loop_steps, position.turn + 1};
}

void Region::run(const Frame& frame, std::span<const codegen::MachineCode> code, int threads, Turns turns) const {
  int team = threads == 1 ? 1 : static_cast<int>(std::min(shared_cycles_ / kCyclesWorthAThread, 4096.0));
  if (team > 1)
    team = at::in_parallel_region() ? 1 : std::min({team, at::get_num_threads(), threads > 0 ? threads : team});
  if (frame.local_bytes > 0) team = std::min(team, frame.local_threads);
  if (team > 1) return run_together(frame, code, team, turns);

  Stopwatch watch(StepProfiler::current());
  for (Position at{0, turns.begin}; at.step < steps_.size(); at = after(at, turns.end)) {
    const Step& step = steps_[at.step];
    run_share(step.work, frame, code, {}, step.runs_backwards_in(at.turn), at.turn);
    watch.lap(step.info);
  }
}

void Region::run_together(const Frame& frame, std::span<const codegen::MachineCode> code, int team, Turns turns) const {
  StepProfiler* profiler = StepProfiler::current();
  // These are LibTorch's own threads. `at::parallel_for` would hide how many of them really came.
  Progress progress;
  std::vector<ChunkQueue> queues(team);
  // The caller notes which steps a condition rules out, so that they cost no barriers. The condition's own buffer may
  // hold something else by the time that a slow thread gets there.
  std::vector<std::uint8_t> is_skipped(has_conditions_ ? steps_.size() : 0);
  const auto note_skipped_from = [&](std::size_t first) {
    const lower::BufferId condition = steps_[first].work.condition;
    if (condition < 0 || *frame.data[condition] != 0) return;
    for (std::size_t i = first; i < steps_.size() && steps_[i].work.condition == condition; ++i) is_skipped[i] = 1;
  };
#pragma omp parallel num_threads(team)
  {
    const std::int64_t me = omp_get_thread_num();
    const std::int64_t members = omp_get_num_threads();
    Stopwatch watch(me == 0 ? profiler : nullptr);
    std::int64_t goal = 0;
    std::uint32_t shared_steps = 0;
    for (Position at{0, turns.begin}; at.step < steps_.size(); at = after(at, turns.end)) {
      const std::size_t i = at.step;
      const Step& step = steps_[i];
      const bool backwards = step.runs_backwards_in(at.turn);
      if (step.work.condition >= 0 && step.is_shared && is_skipped[i] != 0) continue;
      if (step.is_shared) {
        // A step with a condition is nearly always skipped, and then chunks would be all of its cost.
        const double cycles = step.work.condition >= 0 ? 0 : step.work.cycles / static_cast<double>(members);
        const auto chunks = static_cast<std::int64_t>(std::clamp(cycles / kCyclesInAChunk, 1.0, kMostChunks));
        const auto drain = [&](std::int64_t owner) {
          std::int64_t count = 0;
          const bool from_front = (owner == me) != backwards;
          for (; const auto chunk = queues[owner].take(shared_steps, chunks, from_front); ++count) {
            run_share(step.work, frame, code, {owner * chunks + *chunk, members * chunks}, backwards, at.turn, me);
          }
          progress.add(count);
        };
        goal += members * chunks;
        ++shared_steps;
        drain(me);
        if (chunks > 1 || !progress.soon_reaches(goal)) {
          for (std::int64_t other = 1; other < members; ++other) drain((me + other) % members);
        }
      } else {
        // A run of short steps is the caller's alone, and counts as one chunk.
        const std::size_t next = after(at, turns.end).step;
        const bool ends_run = next < steps_.size() && steps_[next].is_shared;
        if (me == 0) run_share(step.work, frame, code, {}, backwards, at.turn);
        if (me == 0 && ends_run) {
          if (step.work.condition < 0 || is_skipped[i] == 0) note_skipped_from(next);
          progress.add(1);
        }
        if (ends_run) ++goal;
      }
      progress.wait_for(goal);
      watch.lap(step.info);
    }
  }
}

}  // namespace kiln::runtime
