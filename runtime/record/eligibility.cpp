#include "runtime/record/eligibility.h"

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/variable.h>

#include "compiler/ir/dtype.h"

namespace kiln::record {

using c10::DispatchKey;
using c10::DispatchKeySet;

const char* active_mode() {
  const auto local = c10::impl::tls_local_dispatch_key_set();
  const DispatchKeySet extra =
      local.included_ - c10::default_included_set - DispatchKeySet({DispatchKey::DeferredInit, DispatchKey::Fake});
  if (extra.empty()) return nullptr;
  if (extra.has(DispatchKey::FuncTorchDynamicLayerFrontMode)) return "a torch.func transform";
  if (extra.has(DispatchKey::Tracer)) return "torch.jit.trace";
  return "a dispatch mode, such as that of torch.export";
}

const char* unusual_kind(const at::TensorBase& tensor) {
  constexpr DispatchKeySet wrappers({DispatchKey::Python, DispatchKey::Functionalize, DispatchKey::FuncTorchBatched,
                                     DispatchKey::FuncTorchGradWrapper, DispatchKey::Batched, DispatchKey::ZeroTensor});
  if (!tensor.defined()) return "an undefined tensor";
  if (tensor.key_set().has_any(wrappers)) return "a tensor subclass or wrapper";
  if (!tensor.is_cpu()) return "a tensor that is not on the CPU";
  if (tensor.is_nested()) return "a nested tensor";
  if (tensor.layout() != c10::kStrided) return "a sparse or blocked tensor";
  if (!ir::dtype_numbered(static_cast<int>(tensor.scalar_type()))) return "a quantised or packed tensor";
  return nullptr;
}

const char* unusual_external_kind(const at::TensorBase& tensor) {
  // Every call asks this of every weight, and nearly all of them are like this.
  constexpr DispatchKeySet plain(
      {DispatchKey::CPU, DispatchKey::ADInplaceOrView, DispatchKey::AutogradCPU, DispatchKey::AutocastCPU});
  if (tensor.key_set() != plain || tensor.scalar_type() != c10::kFloat) {
    if (const char* kind = unusual_kind(tensor)) return kind;
    if (tensor.is_conj() || tensor.is_neg()) return "a lazily conjugated or negated tensor";
  }
  if (tensor.numel() != 0 && tensor.storage().data() == nullptr) return "a tensor whose memory was freed";
  // `_fw_grad` would take a lock for every weight on every call.
  const auto* autograd =
      static_cast<const torch::autograd::AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
  if (autograd != nullptr && autograd->fw_grad_ && !autograd->fw_grad_->empty())
    return "a tensor with a forward-mode gradient";
  return nullptr;
}

}  // namespace kiln::record
