#include "runtime/follow/index_checks.h"

#include <ATen/core/Tensor.h>

#include <algorithm>

#include "compiler/decompose/op_table.h"
#include "runtime/follow/deferred.h"

namespace kiln::follow {
namespace {

/// It also looks at any gaps between the indices, which can only make it say no.
bool lies_within(const at::Tensor& indices, std::int64_t lowest, std::int64_t end, const Segment& segment) {
  const Deferred* deferred = Deferred::of(indices);
  if (indices.scalar_type() != c10::kLong || (deferred != nullptr && &deferred->segment() == &segment)) return false;
  const std::span<const std::byte> bytes = support::bytes_of(indices);
  const std::span values(reinterpret_cast<const std::int64_t*>(bytes.data()), bytes.size() / sizeof(std::int64_t));
  return std::ranges::all_of(values, [&](std::int64_t value) { return lowest <= value && value < end; });
}

/// Whether `relation` holds between the two tensors' sizes in every dimension but `except`.
bool have_sizes(const at::Tensor& a, const auto& relation, const at::Tensor& b, std::int64_t except) {
  for (std::int64_t d = 0; d < a.dim(); ++d) {
    if (d != except && !relation(a.size(d), b.size(d))) return false;
  }
  return true;
}

/// For `embedding_bag`: whether the indices are rows of the table, and the offsets cover them in order.
bool are_valid_bags(c10::ArrayRef<c10::IValue> arguments, const Segment& segment) {
  const std::int64_t rows = arguments[0].toTensor().size(0);
  const at::Tensor& indices = arguments[1].toTensor();
  const at::Tensor& offsets = arguments[2].toTensor();
  const std::int64_t mode = arguments[4].toInt();
  const bool has_weights = arguments[6].isTensor() && arguments[6].toTensor().defined();
  const bool includes_last = arguments[7].toBool();
  const std::int64_t padding = arguments.size() > 8 && arguments[8].isInt() ? arguments[8].toInt() : 0;
  const bool has_valid_arguments = indices.dim() == 1 && offsets.is_contiguous() &&
                                   offsets.numel() > (includes_last ? 1 : 0) && mode >= 0 && mode <= 2 &&
                                   -rows <= padding && padding < rows &&
                                   (!has_weights || (mode == 0 && arguments[6].toTensor().sizes() == indices.sizes()));
  if (!has_valid_arguments || !lies_within(indices, 0, rows, segment) ||
      !lies_within(offsets, 0, indices.numel() + 1, segment)) {
    return false;
  }
  const std::span begins(reinterpret_cast<const std::int64_t*>(support::bytes_of(offsets).data()), offsets.numel());
  return begins.front() == 0 && std::ranges::is_sorted(begins) && (!includes_last || begins.back() == indices.numel());
}

}  // namespace

// The op has run with arguments of the same dtypes and ranks.
bool is_sure_to_succeed(const KnownOp& known, c10::ArrayRef<c10::IValue> arguments, const Segment& segment) {
  const std::string_view name = decompose::table_name(known.node.op);
  if (!arguments[0].isTensor() || arguments[0].toTensor().dim() == 0) return false;
  const at::Tensor& self = arguments[0].toTensor();
  if (name == "embedding") return lies_within(arguments[1].toTensor(), 0, self.size(0), segment);
  if (name == "embedding_bag") return are_valid_bags(arguments, segment);
  if (name == "index") {
    std::int64_t d = 0;
    return std::ranges::all_of(arguments[1].toListRef(), [&](const c10::IValue& index) {
      const std::int64_t size = self.size(d++);
      return !index.isTensor() || !index.toTensor().defined() || lies_within(index.toTensor(), -size, size, segment);
    });
  }

  const bool takes_slices = name == "index_select" || name == "index_add" || name == "index_copy";
  if (!takes_slices && name != "gather" && !name.starts_with("scatter")) return false;
  const std::int64_t dim = c10::maybe_wrap_dim(arguments[1].toInt(), self.dim());
  const at::Tensor& index = arguments[2].toTensor();
  const at::Tensor* source = arguments.size() > 3 && arguments[3].isTensor() ? &arguments[3].toTensor() : nullptr;
  if (source != nullptr && source->dim() != self.dim()) return false;
  const bool has_valid_sizes =
      takes_slices
          ? source == nullptr || (source->size(dim) == index.numel() && have_sizes(*source, std::equal_to(), self, dim))
          : index.dim() == self.dim() && have_sizes(index, std::less_equal(), self, dim) &&
                (source == nullptr || have_sizes(index, std::less_equal(), *source, -1));
  return has_valid_sizes && lies_within(index, 0, self.size(dim), segment);
}

}  // namespace kiln::follow
