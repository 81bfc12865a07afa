#include "runtime/engine/bound_trace.h"

#include <algorithm>

#include "compiler/ir/identical.h"
#include "runtime/record/eligibility.h"
#include "runtime/sizes/specs.h"
#include "runtime/support/memory.h"

namespace kiln::runtime {

void BoundTrace::add_capture(const at::Tensor& tensor, std::int32_t row) {
  captures.push_back(tensor);
  rows.push_back(row);
  const ir::InputSpec& spec = specs_.emplace_back(spec_of(tensor));
  packed_specs_.insert(packed_specs_.end(), {static_cast<std::int64_t>(spec.dtype), std::ssize(spec.strides)});
  for (std::size_t d = 0; d < spec.strides.size(); ++d) {
    packed_specs_.insert(packed_specs_.end(), {spec.sizes[d], spec.strides[d]});
  }
}

bool BoundTrace::captures_keep_their_shapes() const { return std::ranges::equal(captures, specs_, has_shape); }

bool BoundTrace::captures_keep_their_layouts() const {
  std::ranges::for_each(captures, support::prefetch_metadata);
  std::ranges::for_each(captures, support::prefetch_attachments);
  const std::int64_t* expected = packed_specs_.data();
  for (const at::Tensor& capture : captures) {
    if (record::unusual_external_kind(capture) != nullptr) return false;
    const c10::IntArrayRef sizes = capture.sizes();
    const c10::IntArrayRef strides = capture.strides();
    if (expected[0] != static_cast<std::int64_t>(capture.scalar_type()) || expected[1] != std::ssize(sizes))
      return false;
    expected += 2;
    for (std::size_t d = 0; d < sizes.size(); ++d, expected += 2) {
      if (expected[0] != sizes[d] || expected[1] != strides[d]) return false;
    }
  }
  return true;
}

bool BoundTrace::says_the_same_as(const BoundTrace& other) const {
  if (rows != other.rows || specs_ != other.specs_ || !ir::identical(*guarded, *other.guarded)) return false;
  return std::ranges::equal(captures, other.captures, [](const at::Tensor& a, const at::Tensor& b) {
    return a.is_same(b) ||
           (record::unusual_external_kind(a) == nullptr && record::unusual_external_kind(b) == nullptr &&
            std::ranges::equal(support::bytes_of(a), support::bytes_of(b)));
  });
}

}  // namespace kiln::runtime
