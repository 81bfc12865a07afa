#include "runtime/support/published.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <thread>
#include <vector>

namespace kiln::testing {
namespace {

TEST(Publishing, NoThreadSeesAnOlderValueOrKeepsOneAlive) {
  constexpr int kThreads = 4;
  constexpr int kIncrements = 2000;
  runtime::Published<int> published(std::make_shared<const int>(0));
  runtime::ShardCounter increments;
  std::vector<std::vector<std::weak_ptr<const int>>> made(kThreads);
  const auto count_up = [&](std::vector<std::weak_ptr<const int>>& own) {
    while (own.size() < kIncrements) {
      const auto before = published.load();
      const auto after = std::make_shared<const int>(*before + 1);
      if (!published.replace(before, after)) continue;
      increments.increment();
      own.push_back(after);
      EXPECT_GE(*published.load(), *after);
    }
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(made.size());
    for (auto& own : made) threads.emplace_back(count_up, std::ref(own));
  }
  EXPECT_EQ(*published.load(), kThreads * kIncrements);
  EXPECT_EQ(increments.total(), kThreads * kIncrements);
  std::int64_t alive = 0;
  for (const auto& own : made) alive += std::ranges::count(own, false, &std::weak_ptr<const int>::expired);
  EXPECT_EQ(alive, 1);
}

}  // namespace
}  // namespace kiln::testing
