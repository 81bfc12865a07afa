#include "runtime/plan/decode_weight.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>
#include <kiln/error.h>
#include <torch/library.h>

#include <algorithm>
#include <bit>

#include "compiler/decompose/op_table.h"
#include "compiler/ir/panels.h"
#include "compiler/ir/target.h"

namespace kiln::runtime {
namespace {

constexpr std::int64_t kLargestGroup = 1024;

/// The same arithmetic as `ir::decode`.
class EncodedColumns {
 public:
  EncodedColumns(const at::Tensor& panels, ir::WordFormat format)
      : words_(panels.const_data_ptr<std::int32_t>()),
        count_(panels.size(1)),
        width_(panels.size(2)),
        format_(format) {}

  void decode(std::int64_t column, std::span<float> weights) const {
    const std::int32_t* first = words_ + column / width_ * count_ * width_ + column % width_;
    for (; !weights.empty(); first += words_in_group(format_) * width_) {
      const std::int64_t length = std::min(format_.group, std::ssize(weights));
      for (std::int64_t k = 0; k < length; ++k) weights[k] = weight_in_group(first, k);
      weights = weights.subspan(length);
    }
  }

 private:
  [[nodiscard]] float weight_in_group(const std::int32_t* group, std::int64_t k) const {
    const auto word = [&](std::int64_t index) { return static_cast<std::uint32_t>(group[index * width_]); };
    const auto byte = [&](std::int64_t index) { return word(1 + index / 4) >> (index % 4 * 8) & 255; };
    const auto low = std::bit_cast<float>(word(0) << 16);
    const auto high = std::bit_cast<float>(word(0) & 0xffff0000);
    if (!has_scales(format_)) return k == 0 ? low : high;
    if (format_.encoding == ir::Encoding::Int8)
      return (static_cast<float>(byte(k)) - 128) * std::bit_cast<float>(word(0));
    const std::int64_t half = format_.group / 2;
    return static_cast<float>(k < half ? byte(k) & 15 : byte(k - half) >> 4) * high + low;
  }

  const std::int32_t* words_;
  std::int64_t count_;
  std::int64_t width_;
  ir::WordFormat format_;
};

/// The arguments come from a file.
void check_layout(const at::Tensor& panels, std::int64_t bits, std::int64_t group, at::IntArrayRef size,
                  std::int64_t column_dim) {
  const auto require = [](bool holds) {
    if (!holds) throw FormatError("An encoded weight does not have the layout that its trace gives it.");
  };
  require(panels.dim() == 3 && panels.scalar_type() == at::kInt && panels.is_contiguous() && panels.numel() > 0);
  require(bits == 16 ? group == 2
                     : (bits == 8 || bits == 4) && group >= 16 && group <= kLargestGroup && group * bits % 32 == 0);
  require(size.size() >= 2 && size.size() <= 5 && (column_dim == 0 || (column_dim == 1 && size.size() == 2)));
  std::uint64_t count = 0;
  require(std::ranges::min(size) > 0 && !c10::safe_multiplies_u64(size, &count) &&
          std::cmp_less_equal(count, 8 * panels.numel()));
  const std::int64_t columns = size[column_dim];
  const std::int64_t groups = ir::ceil_div(static_cast<std::int64_t>(count) / columns, group);
  require(panels.size(0) == ir::ceil_div(columns, panels.size(2)) &&
          panels.size(1) == groups * ir::words_in_group({ir::encoding_of_bits(bits), group}));
}

at::Tensor decode_weight(const at::Tensor& panels, std::int64_t bits, std::int64_t group, at::IntArrayRef size,
                         std::int64_t column_dim, bool channels_last, at::ScalarType dtype,
                         const std::optional<at::Tensor>& rows) {
  check_layout(panels, bits, group, size, column_dim);
  TORCH_CHECK(at::isFloatingType(dtype) && (!rows || (size.size() == 2 && column_dim == 0)),
              "an encoded weight has the wrong kind");
  const EncodedColumns encoded(panels, {ir::encoding_of_bits(bits), group});
  const std::int64_t columns = size[column_dim];
  const std::int64_t depth = c10::multiply_integers(size) / columns;
  const at::Tensor wanted = rows ? rows->to(at::kLong).contiguous() : at::Tensor();
  const at::Tensor matrix = at::empty({rows ? wanted.numel() : columns, depth}, at::kFloat);
  for (std::int64_t row = 0; row < matrix.size(0); ++row) {
    const std::int64_t column = rows ? wanted.const_data_ptr<std::int64_t>()[row] : row;
    TORCH_CHECK_INDEX(column >= 0 && column < columns, "index out of range in self");
    encoded.decode(column, {matrix.data_ptr<float>() + row * depth, static_cast<std::size_t>(depth)});
  }

  std::vector<std::int64_t> shape = rows ? rows->sizes().vec() : size.vec();
  if (rows) {
    shape.push_back(depth);
    return matrix.view(shape).to(dtype);
  }
  if (column_dim == 1) return matrix.t().contiguous().to(dtype);
  std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  const at::Tensor weight = matrix.view(shape).movedim(-1, 1).to(dtype);
  return channels_last ? weight : weight.contiguous();
}

const torch::Library* define_op() {
  const std::string name(decompose::kDecodeWeight);
  if (c10::Dispatcher::singleton().findSchema({name, ""})) return nullptr;
  auto* library = new torch::Library(torch::Library::FRAGMENT, "kiln", std::nullopt, __FILE__, __LINE__);
  library->def((name + "(Tensor panels, int bits, int group, int[] size, int column_dim, bool channels_last, "
                       "ScalarType dtype, Tensor? rows) -> Tensor")
                   .c_str());
  library->impl(name.c_str(), torch::dispatch(c10::DispatchKey::CPU, &decode_weight));
  return library;
}

}  // namespace

void register_decode_weight() {
  // Kept although nothing reads it, or leak checkers would report the registration.
  [[gnu::used]] static const torch::Library* const registration = define_op();
}

}  // namespace kiln::runtime
