#include "runtime/follow/foresight.h"

#include <ATen/TensorUtils.h>
#include <ATen/core/Tensor.h>

#include <algorithm>

#include "compiler/decompose/op_table.h"

namespace kiln::follow {
namespace {

using ResultKind = KnownOp::Result::Kind;

class KeyedCall final : public decompose::SizedCall {
 public:
  KeyedCall(const KnownOp& known, const OpKey& key) : SizedCall(known.node), known_(known), key_(key) {}

  [[nodiscard]] ir::Sizes sizes_of(ir::ValueId value) const override {
    const auto* found = std::ranges::find(key_.values, value);
    if (found == key_.values.end()) return {};
    const c10::IntArrayRef sizes = key_.tensors[found - key_.values.begin()]->sizes();
    return {sizes.begin(), sizes.end()};
  }
  [[nodiscard]] ir::Size integer_at(std::int64_t position) const override {
    return key_.integers[position - known_.first_integer];
  }

 private:
  const KnownOp& known_;
  const OpKey& key_;
};

std::int64_t form_of(const ir::Shape& sizes, bool is_view) {
  std::uint64_t form = is_view ? 2 : 1;
  for (const std::int64_t size : sizes) form = form * 3 + std::min<std::int64_t>(size, 2);
  return static_cast<std::int64_t>(form);
}

ir::Layout layout_of(const at::Tensor& tensor) {
  return {tensor.sizes().vec(), tensor.strides().vec(), tensor.storage_offset()};
}

/// Dense, with the dimensions in the order of `learned`, whose sizes are 1 where these are.
ir::Shape strides_like(const ir::Layout& learned, const ir::Shape& sizes) {
  ir::Shape strides(sizes.size());
  for (std::size_t d = 0; d < sizes.size(); ++d) {
    std::int64_t learned_inside = 1;
    strides[d] = 1;
    for (std::size_t inner = 0; inner < sizes.size(); ++inner) {
      if (learned.strides[inner] >= learned.strides[d]) continue;
      learned_inside *= learned.sizes[inner];
      strides[d] *= sizes[inner];
    }
    // Such a stride moves nothing, and is often handed down from an argument.
    if (sizes[d] == 1 && learned_inside != learned.strides[d]) strides[d] = learned.strides[d];
  }
  return strides;
}

std::optional<Foreseen> by_rule(const KnownOp& known, const OpKey& key) {
  const KeyedCall call(known, key);
  const auto shapes = result_sizes(*known.rule, call);
  if (!shapes || shapes->size() != known.results.size()) return std::nullopt;
  const bool takes_other = takes_other_kernel(call);
  Foreseen foreseen{.form = {takes_other ? 1 : 0}, .has_learned_form = takes_other == known.took_other_kernel};
  for (std::size_t i = 0; i < shapes->size(); ++i) {
    const KnownOp::Result& result = known.results[i];
    ir::Layout& layout = foreseen.layouts.emplace_back();
    layout.sizes.resize((*shapes)[i].size());
    std::ranges::transform((*shapes)[i], layout.sizes.begin(), &ir::Size::example);
    if (std::ranges::any_of(layout.sizes, [](std::int64_t size) { return size < 0; })) return std::nullopt;

    bool is_view = result.kind != ResultKind::New;
    if (result.kind == ResultKind::Same) {
      if (key.tensors[result.argument]->sizes() != layout.sizes) return std::nullopt;
      layout = layout_of(*key.tensors[result.argument]);
    } else if (known.reshapes) {
      const at::Tensor& base = *key.tensors.front();
      auto strides = at::detail::computeStride(base.sizes(), base.strides(), c10::IntArrayRef(layout.sizes));
      is_view = strides.has_value();
      if (strides) layout = {std::move(layout.sizes), std::move(*strides), base.storage_offset()};
    } else if (is_view) {
      return std::nullopt;
    }
    foreseen.has_learned_form &= foreseen.form.emplace_back(form_of(layout.sizes, is_view)) ==
                                 form_of(result.layout.sizes, result.kind != ResultKind::New);
    if (foreseen.has_learned_form && !is_view) layout.strides = strides_like(result.layout, layout.sizes);
  }
  return foreseen;
}

std::optional<Foreseen> by_stand_ins(const KnownOp& known, const c10::OperatorHandle& op,
                                     c10::ArrayRef<c10::IValue> arguments) {
  const at::AutoDispatchBelowADInplaceOrView plain;
  std::vector<c10::IValue> stack = arguments.vec();
  for (c10::IValue& argument : stack) {
    if (!argument.isTensor() || !argument.toTensor().defined()) continue;
    const at::Tensor& tensor = argument.toTensor();
    auto stand_in = c10::make_intrusive<c10::TensorImpl>(c10::Storage(storage_of(tensor)),
                                                         c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
    stand_in->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    argument = at::Tensor(std::move(stand_in));
  }
  const c10::TensorImpl* base = stack.front().unsafeToTensorImpl();
  try {
    op.callBoxed(stack);
  } catch (const c10::Error&) {
    return std::nullopt;
  }
  Foreseen foreseen{.has_learned_form = true};
  for (const c10::IValue& result : stack) {
    for_each_tensor(result, [&](const at::Tensor& view) {
      const bool is_same = view.unsafeGetTensorImpl() == base && known.results.front().kind == ResultKind::Same;
      foreseen.form.push_back(2 * view.dim() + (is_same ? 1 : 0));
      foreseen.layouts.push_back(layout_of(view));
    });
  }
  foreseen.has_learned_form = std::ranges::equal(foreseen.form, known.results, {}, {}, [](const KnownOp::Result& one) {
    return 2 * std::ssize(one.layout.sizes) + (one.kind == ResultKind::Same ? 1 : 0);
  });
  return foreseen;
}

}  // namespace

std::optional<Foreseen> foresee(const KnownOp& known, const c10::OperatorHandle& op, const OpKey& key,
                                c10::ArrayRef<c10::IValue> arguments) {
  if (known.foresight == KnownOp::Foresight::None) return std::nullopt;
  return known.foresight == KnownOp::Foresight::ByRule ? by_rule(known, key) : by_stand_ins(known, op, arguments);
}

void choose_foresight(KnownOp& learned, const c10::OperatorHandle& op, const OpFacts& facts, const OpKey& key,
                      c10::ArrayRef<c10::IValue> arguments) {
  const auto has_room_to_spare = [](const KnownOp::Result& result) { return result.bytes != 0; };
  const auto is_new = [](const KnownOp::Result& result) { return result.kind == ResultKind::New; };
  if (std::ranges::any_of(learned.results, has_room_to_spare)) return;
  if (facts.kind == OpFacts::Kind::MakesViews) {
    if (std::ranges::any_of(learned.results, is_new) || !arguments.front().isTensor()) return;
    learned.foresight = KnownOp::Foresight::ByStandIns;
  } else {
    const std::string_view name = decompose::table_name(learned.node.op);
    learned.reshapes = name.starts_with("reshape") || name == "flatten";
    learned.rule = decompose::find_size_rule(learned.node.op);
    // Of the kernels that a convolution of volumes chooses by size, only some keep its channels last.
    const auto is_unusual_volume = [](const at::Tensor* one) { return one->dim() == 5 && !one->is_contiguous(); };
    if (name.find("conv") != std::string_view::npos && std::ranges::any_of(key.tensors, is_unusual_volume)) return;
    const KeyedCall call(learned, key);
    if (learned.rule == nullptr || !result_sizes(*learned.rule, call)) return;
    learned.took_other_kernel = takes_other_kernel(call);
    learned.foresight = KnownOp::Foresight::ByRule;
  }
  const auto foreseen = foresee(learned, op, key, arguments);
  if (!foreseen || !foreseen->has_learned_form ||
      !std::ranges::equal(foreseen->layouts, learned.results, {}, {}, &KnownOp::Result::layout)) {
    learned.foresight = KnownOp::Foresight::None;
  }
}

}  // namespace kiln::follow
