#include "runtime/record/autocast.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <array>

namespace kiln::record {
namespace {

/// Composite ops that autocast leaves alone, and that compile better whole.
constexpr auto kUntouchedByAutocast = std::to_array<std::string_view>(
    {"aten::_weight_norm", "aten::adaptive_avg_pool2d", "aten::batch_norm", "aten::group_norm", "aten::instance_norm",
     "aten::item", "aten::layer_norm", "aten::max_pool2d", "aten::rms_norm", "aten::upsample_bilinear2d",
     "aten::upsample_nearest2d"});

/// Ops with kernels of their own that call ops which autocast changes.
constexpr auto kReachedInside =
    std::to_array<std::string_view>({"aten::_transformer_encoder_layer_fwd", "aten::convolution"});

}  // namespace

std::optional<ir::DType> autocast_dtype() {
  if (!is_autocasting()) return std::nullopt;
  return static_cast<ir::DType>(at::autocast::get_autocast_dtype(at::kCPU));
}

bool autocast_reaches(const c10::OperatorHandle& op) {
  if (op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCPU)) return true;
  const c10::FunctionSchema& schema = op.schema();
  if (std::ranges::count(kReachedInside, schema.name()) > 0) return true;
  const auto is_alias = [](const c10::Argument& result) { return result.alias_info() != nullptr; };
  const auto is_tensor = [](const c10::Argument& result) { return result.type()->kind() == c10::TypeKind::TensorType; };
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && std::ranges::any_of(schema.returns(), is_tensor) &&
         std::ranges::none_of(schema.returns(), is_alias) &&
         std::ranges::count(kUntouchedByAutocast, schema.name()) == 0;
}

void without_cached_casts(c10::function_ref<void()> run) {
  const auto restore = c10::make_scope_exit(
      [was = at::autocast::is_autocast_cache_enabled()] { at::autocast::set_autocast_cache_enabled(was); });
  at::autocast::set_autocast_cache_enabled(false);
  run();
}

}  // namespace kiln::record
