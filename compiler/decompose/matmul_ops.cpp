#include "compiler/decompose/formulas.h"
#include "compiler/decompose/op_table.h"

namespace kiln::decompose {
namespace {

Decomposition product_of(std::string_view left, std::string_view right) {
  return [=](OpCall& c) { return matrix_product(c.tensor(left), c.tensor(right)); };
}

/// beta * self + alpha * (left @ right), in which a beta of 0 drops even a NaN.
Decomposition add_product_of(std::string_view left, std::string_view right) {
  return [=](OpCall& c) {
    support_only(c.real("alpha") != 0);
    const auto times = [&](std::string_view factor, Value x) { return c.real(factor) == 1 ? x : x * c.real(factor); };
    const Value product = times("alpha", matrix_product(c.tensor(left), c.tensor(right)));
    return c.real("beta") == 0 ? product : product + times("beta", c.operand("self", product.dtype()));
  };
}

}  // namespace

OpTable matmul_ops() {
  return {
      {"linear", [](OpCall& c) { return linear(c.tensor("input"), c.tensor("weight"), c.optional_tensor("bias")); }},
      {"matmul", product_of("self", "other")},
      {"linalg_matmul", product_of("self", "other")},
      {"mm", product_of("self", "mat2")},
      {"bmm", product_of("self", "mat2")},
      {"mv", product_of("self", "vec")},
      {"dot", [](OpCall& c) { return sum(floating(c.self()) * c.tensor("tensor"), {0}); }},
      {"outer",
       [](OpCall& c) {
         return unsqueeze(c.operand("self", c.result_dtype()), 1) * c.operand("vec2", c.result_dtype());
       }},
      {"addmm", add_product_of("mat1", "mat2")},
      {"_addmm_activation",
       [](OpCall& c) {
         const Value x = add_product_of("mat1", "mat2")(c).values.front();
         return c.flag("use_gelu") ? gelu(x) : relu(x);
       }},
      {"addmv", add_product_of("mat", "vec")},
      {"baddbmm", add_product_of("batch1", "batch2")},
  };
}

}  // namespace kiln::decompose
