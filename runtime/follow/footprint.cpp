#include "runtime/follow/footprint.h"

#include <algorithm>
#include <bit>
#include <unordered_set>

#include "runtime/follow/op_key.h"

namespace kiln::follow {
namespace {

std::uint64_t with_scalar(std::uint64_t hash, const c10::Scalar& scalar) {
  const c10::complex<double> number = scalar.toComplexDouble();
  return hash_with(hash_with(hash, std::bit_cast<std::uint64_t>(number.real())),
                   std::bit_cast<std::uint64_t>(number.imag()));
}

std::uint64_t with_value(std::uint64_t hash, const c10::IValue& value) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    const bool is_number = tensor.defined() && tensor.unsafeGetTensorImpl()->is_wrapped_number();
    return is_number ? with_scalar(hash, tensor.item()) : hash;
  }
  if (value.isInt()) return hash_with(hash, value.toInt());
  if (value.isDouble()) return hash_with(hash, std::bit_cast<std::uint64_t>(value.toDouble()));
  if (value.isBool() || value.isComplexDouble()) return with_scalar(hash, value.toScalar());
  if (value.isString()) return hash_with(hash, std::hash<std::string>()(value.toStringRef()));
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) hash = with_value(hash, item);
  }
  return hash_with(hash, 1);
}

}  // namespace

void Footprint::add_op(std::uint64_t word) { ops = hash_with(ops, word); }

void Footprint::add_argument(const c10::IValue& value) { ops = with_value(ops, value); }

void Footprint::add_read(const c10::IValue& value) { reads = with_value(hash_with(reads, 1), value); }

void Footprint::keep_only(std::span<const at::Tensor> captures) {
  std::unordered_set<const c10::TensorImpl*> captured;
  for (const at::Tensor& capture : captures) captured.insert(capture.unsafeGetTensorImpl());
  std::ranges::replace_if(others, [&](const c10::TensorImpl* one) { return !captured.contains(one); }, nullptr);
}

bool Footprint::is_repeated_by(const Footprint& later) const {
  return ops == later.ops && reads == later.reads &&
         std::ranges::equal(others, later.others,
                            [](const auto* own, const auto* other) { return !own || own == other; });
}

}  // namespace kiln::follow
