#pragma once

#include <c10/util/FunctionRef.h>
#include <kiln/compiled.h>

#include <memory>
#include <span>

#include "runtime/engine/engine.h"

namespace kiln::runtime {

/// What `CompiledImpl::declare_dynamic_sizes` or `declare_dynamic_batch` was given.
struct DeclaredSizes {
  /// These two throw where the arguments contradict each other.
  static DeclaredSizes of(std::span<const at::Tensor> example, std::vector<DynamicSize> sizes);
  static DeclaredSizes of(std::span<const at::Tensor> example, const DynamicBatch& batch);

  /// Copies of the user's.
  std::vector<at::Tensor> example;
  std::vector<DynamicSize> sizes;
  /// A batch is refused unless the first few sizes, and some beyond, do the same.
  bool is_batch = false;
};

/// Follows the original at every size, without its arithmetic, and stores a trace for each set of sizes at which it
/// does the same.
void declare_sizes(Engine& engine, const DeclaredSizes& declared,
                   c10::function_ref<std::unique_ptr<Call>(std::span<const at::Tensor>)> call_on);

}  // namespace kiln::runtime
