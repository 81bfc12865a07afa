#include <gtest/gtest.h>
#include <kiln/kiln.h>
#include <torch/torch.h>

#include <sstream>

namespace kiln {
namespace {

TEST(Profile, GivesEachStepItsOpsTimeAndOperations) {
  const at::Tensor weight = torch::randn({32, 32});
  const Compiled fast = compile([&](const at::Tensor& x) { return torch::linalg_det(torch::linear(x, weight)); });
  const Profile measured = profile(fast, {torch::randn({32, 32})});

  ASSERT_EQ(measured.steps.size(), 2) << measured;
  const Profile::Step& product = measured.steps.front();
  EXPECT_TRUE(product.generated);
  EXPECT_EQ(product.ops, "linear");
  EXPECT_EQ(product.flops, 2 * 32 * 32 * 32);
  EXPECT_FALSE(measured.steps.back().generated);
  EXPECT_DOUBLE_EQ(measured.generated_share(), product.seconds / measured.seconds);
  EXPECT_GE(explain(fast).compiled_calls, measured.calls);
  EXPECT_NE((std::ostringstream() << measured).str().find("ATen: " + measured.steps.back().ops), std::string::npos);
}

}  // namespace
}  // namespace kiln
