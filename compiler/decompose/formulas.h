#pragma once

#include <optional>

#include "compiler/decompose/op_call.h"

// What several decompositions have in common.
namespace kiln::decompose {

using ir::Dims;
using ir::dims_from;
using ir::DType;
using ir::kInfinity;
using ir::ScalarOp;
using ir::Size;
using ir::Sizes;
using ir::Value;

inline Value sqrt(Value x) { return apply(ScalarOp::Sqrt, x); }
inline Value exp(Value x) { return apply(ScalarOp::Exp, x); }
inline Value log(Value x) { return apply(ScalarOp::Log, x); }
inline Value log1p(Value x) { return apply(ScalarOp::Log1p, x); }
inline Value tanh(Value x) { return apply(ScalarOp::Tanh, x); }
inline Value clamp(Value x, ir::Operand low, ir::Operand high) { return minimum(maximum(x, low), high); }
inline Value relu(Value x) { return maximum(x, 0); }
inline Value sigmoid(Value x) { return 1 / (1 + exp(-x)); }
inline Value log_sigmoid(Value x) { return minimum(x, 0) - log1p(exp(-abs(x))); }
inline Value like(Value x, ir::Number number) { return constant(x.graph(), number, x.dtype(), x.shape()); }
Value gelu(Value x);

/// `x`, which must be of a floating-point dtype.
Value floating(Value x);

/// The shape of a batch of matrices.
Sizes batch_shape(Sizes batch, Size rows, Size columns);

// These keep the reduced dimensions, with size 1.
Value sum(Value x, const Dims& dims);
Value mean(Value x, const Dims& dims);
/// A mean that is exact where all elements are equal. Any error there would be taken for their spread.
Value centre_of(Value x, const Dims& dims);
Value vector_norm(Value x, const Dims& dims, double order);
Value softmax(Value x, const Dims& dims);
Value log_softmax(Value x, const Dims& dims);

struct Normalized {
  Value output;
  Value mean;
  Value inverse_deviation;
  Value variance;
};
Normalized normalize(Value x, const Dims& dims, double epsilon);
Value scale_and_shift(Value x, std::optional<Value> weight, std::optional<Value> bias);

/// A batch or instance norm by its running statistics, as vectors to multiply and add along the channels.
struct ChannelAffine {
  Value factor;
  Value offset;
};
ChannelAffine running_statistics(const OpCall& norm);

/// `torch.matmul`.
Value matrix_product(Value a, Value b);
Value linear(Value x, Value weight, std::optional<Value> bias);

}  // namespace kiln::decompose
