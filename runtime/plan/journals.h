#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "compiler/lower/program.h"
#include "runtime/plan/frame.h"

namespace kiln::runtime {

/// Takes back what a run's kernels wrote into the caller's storages, from the journals that they kept.
class Journals {
 public:
  /// Notes the journals of `work`, which is a part of the executable's step number `step`.
  void add(const lower::ComputeStep& work, std::size_t step, const std::vector<lower::Buffer>& buffers);

  /// For a run that has made its first `steps` steps.
  void take_back(const Frame& frame, std::size_t steps) const noexcept;

 private:
  struct Kept {
    std::size_t step = 0;
    lower::KernelCall::Argument written;
    lower::BufferId indices = 0;
    lower::BufferId elements = 0;
    std::int64_t entries = 0;
    std::int64_t element_bytes = 0;
  };

  std::vector<Kept> kept_;
};

}  // namespace kiln::runtime
