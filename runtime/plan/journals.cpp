#include "runtime/plan/journals.h"

#include <cstring>
#include <ranges>

namespace kiln::runtime {

void Journals::add(const lower::ComputeStep& work, std::size_t step, const std::vector<lower::Buffer>& buffers) {
  for (const auto& part : work.parts) {
    const auto* call = std::get_if<lower::KernelCall>(&part);
    if (call == nullptr || !call->keeps_journal) continue;
    const lower::BufferId indices = call->arguments.rbegin()[1].buffer;
    const lower::BufferId elements = call->arguments.back().buffer;
    const std::int64_t entries = buffers[indices].bytes.fixed() / size_of(ir::DType::Int64);
    kept_.push_back(
        {step, call->arguments.front(), indices, elements, entries, buffers[elements].bytes.fixed() / entries});
  }
}

// Backwards, so that an element that was written several times ends as it was before the first.
void Journals::take_back(const Frame& frame, std::size_t steps) const noexcept {
  for (const auto& kept : kept_ | std::views::reverse) {
    if (kept.step >= steps) continue;
    char* written = frame.data[kept.written.buffer] + kept.written.byte_offset.example();
    const auto* indices = reinterpret_cast<const std::int64_t*>(frame.data[kept.indices]);
    const std::int64_t bytes = kept.element_bytes;
    for (std::int64_t i = kept.entries; i-- > 0;)
      std::memcpy(written + indices[i] * bytes, frame.data[kept.elements] + i * bytes, bytes);
  }
}

}  // namespace kiln::runtime
