#pragma once

#include <utility>

#include "compiler/decompose/formulas.h"

namespace kiln::decompose {

/// The way back from a pooling's windows to its input. Its arrays are [batch, then a quotient and a remainder by the
/// stride for each dimension of the padded input, channels, then the windows that reach the element in each dimension].
/// So each element gathers its gradient, and no two are written to one place.
class Unpooling {
 public:
  Unpooling(const OpCall& call, ir::Windows windows, Sizes padding)
      : call_(&call), windows_(std::move(windows)), padding_(std::move(padding)), rank_(std::ssize(padding_)) {
    const Sizes& input = call.result_shape();
    plane_.assign(input.end() - rank_, input.end());
    const Value gradient = call.tensor("grad_output");
    // The work keeps to the order in which the gradient or the input lies.
    const auto has_channels_last = [&](Value x) { return x.layout().strides[x.dim(-rank_ - 1)] == 1; };
    if (has_channels_last(gradient) || has_channels_last(call.self())) channels_ = gradient.size(-rank_ - 1);
    shape_ = {count_of(input) / count_of(plane_) / channels_};
    for (std::int64_t d = 0; d < rank_; ++d)
      shape_.insert(shape_.end(), {ceil_div(plane_[d] + padding_[d], windows_.stride[d]), windows_.stride[d]});
    shape_.push_back(channels_);
    for (std::int64_t d = 0; d < rank_; ++d)
      shape_.push_back(ceil_div(windows_.dilation[d] * (windows_.kernel[d] - 1) + 1, windows_.stride[d]));
  }

  /// `x` has an element for each window.
  [[nodiscard]] Value by_input(Value x, ir::Number fill) const {
    Sizes pooled{shape_[0], channels_};
    pooled.insert(pooled.end(), windows_.positions.begin(), windows_.positions.end());
    Sizes before(rank_ + 2, 0);
    Sizes after = before;
    for (std::int64_t d = 0; d < rank_; ++d) {
      before[d + 1] = shape_[reach_dim(d)] - 1;
      after[d + 1] = max(shape_[2 * d + 1] - windows_.positions[d], 0);
    }
    x = pad_row_major(move_dim(reshape(x, pooled), 1, -1), before, after, fill);
    const Sizes strides = ir::strides_in_order(x.shape());
    ir::Placement layout{shape_, Sizes(shape_.size(), 0), 0};
    layout.strides[0] = strides[0];
    layout.strides[2 * rank_ + 1] = 1;
    for (std::int64_t d = 0; d < rank_; ++d) layout.strides[2 * d + 1] = layout.strides[reach_dim(d)] = strides[d + 1];
    return view(x, layout);
  }

  /// Each element's place in its plane, as max pooling numbers them.
  [[nodiscard]] Value places() const {
    Value place = constant(call_->graph(), std::int64_t{0}, DType::Int32);
    for (std::int64_t d = 0; d < rank_; ++d)
      place = place * plane_[d] + (along(2 * d + 1) * windows_.stride[d] + along(2 * d + 2) - padding_[d]);
    return place;
  }

  /// Whether the element lies in the window, where that has no dilation.
  [[nodiscard]] Value is_covered() const {
    Value covered = constant(call_->graph(), std::int64_t{1}, DType::Bool);
    for (std::int64_t d = 0; d < rank_; ++d) {
      const Value windows_back = shape_[reach_dim(d)] - 1 - along(reach_dim(d));
      covered = covered & less(windows_back * windows_.stride[d] + along(2 * d + 2), windows_.kernel[d]);
    }
    return covered;
  }

  /// Sums what the windows give to each element of the input.
  [[nodiscard]] Value gathered(Value shares) const {
    Sizes padded{shape_[0]};
    for (std::int64_t d = 0; d < rank_; ++d) padded.push_back(shape_[2 * d + 1] * shape_[2 * d + 2]);
    padded.push_back(channels_);
    Value x = reshape(reduce(ScalarOp::Add, shares, dims_from(reach_dim(0), reach_dim(rank_))), padded);
    for (std::int64_t d = 0; d < rank_; ++d) x = slice(x, d + 1, padding_[d], plane_[d]);
    return reshape(move_dim(x, -1, 1), call_->result_shape());
  }

 private:
  [[nodiscard]] std::int64_t reach_dim(std::int64_t d) const { return 2 * rank_ + 2 + d; }
  [[nodiscard]] Value along(std::int64_t dim) const {
    Sizes shape(shape_.size(), 1);
    shape[dim] = shape_[dim];
    return cast(iota(call_->graph(), shape), DType::Int32);
  }

  const OpCall* call_;
  ir::Windows windows_;
  Sizes padding_;
  std::int64_t rank_;
  Sizes plane_;
  Size channels_ = 1;
  Sizes shape_;
};

}  // namespace kiln::decompose
