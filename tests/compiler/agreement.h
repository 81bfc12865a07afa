#pragma once

#include <ATen/Version.h>
#include <gtest/gtest.h>
#include <kiln/kiln.h>
#include <torch/torch.h>

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "platform/cpu.h"
#include "tests/support/scoped_environment.h"

// Compares generated kernels with ATen.
namespace kiln::testing {

using Tensors = std::vector<at::Tensor>;
using Function = std::function<Tensors(const Tensors&)>;

/// A `KILN_CPU` for each. Arm's instruction sets differ only in low precision.
inline std::vector<std::string> vector_widths() {
  if (platform::kIsArm) return {"baseline"};
  return {"avx512", "avx2", "baseline", "avx512-emulated"};
}

/// Runs a test once under each of those.
class OnEachCpu : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const bool has_avx512 = at::get_cpu_capability() == "AVX512";
    if (GetParam() == (has_avx512 ? "avx512-emulated" : "avx512"))
      GTEST_SKIP() << "this CPU runs AVX-512's schedules " << (has_avx512 ? "itself" : "only as avx512-emulated");
    torch::manual_seed(0);
  }

 private:
  ScopedEnvironment cpu_{"KILN_CPU", GetParam()};
  torch::NoGradGuard no_grad_;
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument names a class.
#define KILN_TEST_ON_EACH_CPU(Suite)                                                        \
  class Suite : public kiln::testing::OnEachCpu {};                                         \
  INSTANTIATE_TEST_SUITE_P(Cpu, Suite, ::testing::ValuesIn(kiln::testing::vector_widths()), \
                           [](const auto& info) { return info.param == "avx512-emulated" ? "emulated" : info.param; })
// NOLINTEND(bugprone-macro-parentheses)

/// Floats are normal around 0, and integers lie within 20 of it.
inline at::Tensor random_tensor(at::IntArrayRef sizes, at::ScalarType dtype = at::kFloat) {
  if (at::isFloatingType(dtype)) return torch::randn(sizes, dtype);
  return torch::randint(at::isSignedType(dtype) ? -20 : 0, dtype == at::kBool ? 2 : 21, sizes, dtype);
}

/// Other values in the same layouts.
inline Tensors renewed(const Tensors& tensors) {
  Tensors others;
  for (const at::Tensor& x : tensors) {
    const auto elements = static_cast<std::int64_t>(x.storage().nbytes()) / x.element_size();
    others.push_back(random_tensor({elements}, x.scalar_type()).as_strided(x.sizes(), x.strides(), x.storage_offset()));
  }
  return others;
}

/// Integers must be equal. A float may be off by `roundings` of its dtype's epsilon, relative to its size plus 1.
inline ::testing::AssertionResult agree(const at::Tensor& got, const at::Tensor& want, double roundings) {
  if (got.scalar_type() != want.scalar_type() || got.sizes() != want.sizes() || got.strides() != want.strides()) {
    return ::testing::AssertionFailure() << got.toString() << got.sizes() << " with strides " << got.strides()
                                         << " is not " << want.toString() << want.sizes() << " with " << want.strides();
  }
  const double tolerance = roundings * (want.scalar_type() == at::kDouble ? 0x1p-52 : 0x1p-23);
  const at::Tensor close =
      want.is_floating_point() ? got.isclose(want, tolerance, tolerance, /*equal_nan=*/true) : got == want;
  if (close.all().item<bool>()) return ::testing::AssertionSuccess();
  const auto first = close.flatten().to(at::kByte).argmin().item<std::int64_t>();
  return ::testing::AssertionFailure() << (~close).sum().item() << " elements of " << want.toString() << want.sizes()
                                       << " differ; element " << first << " is " << got.flatten()[first].item()
                                       << " and not " << want.flatten()[first].item();
}

inline void expect_agreement(const Tensors& got, const Tensors& want, double roundings) {
  ASSERT_EQ(got.size(), want.size());
  for (std::size_t i = 0; i < got.size(); ++i) EXPECT_TRUE(agree(got[i], want[i], roundings)) << "output " << i;
}

/// A function that has been traced once, and whose later calls must be served by generated code alone.
class Generated {
 public:
  Generated(Function function, const Tensors& traced)
      : function_(std::move(function)), fast_(compile(function_, {.strict = true, .assume_pure = true})) {
    fast_->run(traced);
  }

  Tensors operator()(const Tensors& inputs) {
    const std::int64_t calls = explain(fast_).compiled_calls;
    Tensors outputs = fast_->run(inputs);
    const Report report = explain(fast_);
    EXPECT_TRUE(report.traces == 1 && report.compiled_calls == calls + 1 && report.aten_ops.empty()) << report;
    return outputs;
  }

  void expect_as_eager(const Tensors& inputs, double roundings = 8) {
    expect_agreement((*this)(inputs), function_(inputs), roundings);
  }

 private:
  Function function_;
  Compiled fast_;
};

/// Traces with `inputs`, and compares with other values.
inline void expect_generated_as_eager(const Function& function, const Tensors& inputs, double roundings = 8) {
  Generated(function, inputs).expect_as_eager(renewed(inputs), roundings);
}

}  // namespace kiln::testing
