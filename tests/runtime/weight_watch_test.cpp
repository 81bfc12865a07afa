#include "runtime/plan/weight_watch.h"

#include <ATen/MapAllocator.h>

#include <algorithm>
#include <fstream>
#include <numeric>
#include <set>
#include <thread>

#include "runtime/plan/mappings.h"
#include "runtime/plan/weight_watches.h"
#include "runtime/support/checksum.h"
#include "runtime/support/memory.h"
#include "tests/runtime/support.h"
#include "tests/support/scratch_folder.h"

namespace kiln::testing {
namespace {

using runtime::WeightWatch;
using runtime::WeightWatches;

WeightWatches watch_all(const Tensors& weights, const WeightWatches* earlier = nullptr) {
  std::vector<std::size_t> positions(weights.size());
  std::iota(positions.begin(), positions.end(), 0);
  return {weights, positions, /*frozen=*/false, earlier};
}

bool holds_for_a_rotation(const WeightWatches& watches, const Tensors& weights) {
  for (std::size_t call = 0; call < WeightWatches::kCallsPerRotation; ++call) {
    if (!watches.unchanged(weights, 0)) return false;
  }
  return true;
}

TEST(WeightWatching, ReadsLeaveItAloneAndEveryKindOfWriteShows) {
  const Tensor weight = torch::randn({4, 4});
  const std::vector<std::function<void()>> writes{
      [&] { weight.add_(1); },
      [&] { weight.data()[2].zero_(); },
      [&] { weight.data_ptr<float>()[0] = 1; },
      [&] { weight.set_data(weight.clone()); },
  };
  for (const auto& write : writes) {
    const WeightWatch watch(weight, false);
    torch::linear(weight.clone(), weight);
    EXPECT_TRUE(watch.unchanged(weight));
    write();
    EXPECT_FALSE(watch.unchanged(weight));
  }
}

TEST(WeightWatching, ANewWatchNeitherRevivesNorEndsAnOlderOne) {
  const Tensor weight = torch::randn({4});
  const WeightWatch first(weight, false);
  EXPECT_TRUE(WeightWatch(weight, false).unchanged(weight));
  EXPECT_TRUE(first.unchanged(weight));
  weight.mul_(2);
  const WeightWatch second(weight, false);
  EXPECT_FALSE(first.unchanged(weight));
  EXPECT_TRUE(second.unchanged(weight));
}

TEST(WeightWatching, ANewWatchDoesNotReviveOnesThatAreAskedTogether) {
  const std::vector<Tensor> weights{torch::randn({4})};
  const WeightWatches watches = watch_all(weights);
  EXPECT_TRUE(watches.unchanged(weights, 0));
  weights[0].mul_(2);
  const WeightWatch later(weights[0], false);
  EXPECT_FALSE(watches.unchanged(weights, 0));
}

TEST(WeightWatching, ForeignMemoryIsChecksummedUnlessFrozen) {
  std::vector<float> memory(101, 1);
  const Tensor weight = torch::from_blob(memory.data(), {101});
  const WeightWatch frozen(weight, true);
  for (float& element : memory) {
    const WeightWatch watch(weight, false);
    EXPECT_TRUE(watch.unchanged(weight));
    element = -element;
    EXPECT_FALSE(watch.unchanged(weight));
  }
  EXPECT_TRUE(frozen.unchanged(weight));
}

TEST(Checksums, EachByteIsCheckedByExactlyOneShare) {
  for (const std::size_t size : {1, 63, 64, 65, 4096, 16384, 16385, 70001}) {
    std::vector<std::byte> bytes(size);
    const runtime::BlockChecksums sums(bytes);
    for (const std::size_t at : {std::size_t{0}, size / 2, size - 1}) {
      bytes[at] = std::byte{1};
      int failures = 0;
      for (std::size_t share = 0; share < 3; ++share) failures += sums.hold(bytes, {share, 3}) ? 0 : 1;
      EXPECT_EQ(failures, 1) << "byte " << at << " of " << size;
      bytes[at] = std::byte{0};
    }
    EXPECT_TRUE(sums.hold(bytes));
  }
}

TEST(Checksums, ShowRearrangementsAndChangesOfSign) {
  // xxHash sums 1,024 bytes at a time. A row of the first is a fraction of that, and one of the others a multiple.
  for (const Tensor& weight : {torch::eye(24), torch::eye(8, 1024), torch::randn({8, 1024})}) {
    std::vector<Tensor> variants{weight, -weight, weight.roll(1, 1), weight.roll(2, 1), weight.roll(16, 1)};
    for (std::int64_t first = 0; first < weight.size(0); ++first) {
      variants.push_back(weight.clone());
      variants.back()[first].neg_();
      for (std::int64_t second = 0; second < first; ++second) {
        variants.push_back(weight.clone());
        variants.back()[first].copy_(weight[second]);
        variants.back()[second].copy_(weight[first]);
      }
    }
    std::set<std::uint64_t> sums;
    for (const Tensor& variant : variants) sums.insert(support::checksum(support::bytes_of(variant)));
    EXPECT_EQ(sums.size(), variants.size());
  }
}

TEST(WeightWatching, WatchesThatAreAskedTogetherSeeAChangeInAnyPartOfAnyWeight) {
  constexpr std::int64_t kSize = 100'003;
  std::vector<float> memory(3 * kSize);
  std::iota(memory.begin(), memory.end(), 1.0F);
  std::vector<Tensor> weights;
  weights.reserve(3);
  for (std::size_t i = 0; i < 3; ++i) weights.push_back(torch::from_blob(&memory[i * kSize], {kSize}));
  for (const int threads : {0, 1}) {
    for (const std::int64_t at : {std::int64_t{0}, kSize / 2, kSize - 1, kSize, 3 * kSize - 1}) {
      const WeightWatches watches = watch_all(weights);
      EXPECT_TRUE(watches.unchanged(weights, threads));
      memory[at] = -memory[at];
      EXPECT_FALSE(watches.unchanged(weights, threads));
      memory[at] = -memory[at];
    }
  }
  const WeightWatches watches = watch_all(weights);
  std::swap_ranges(memory.data(), &memory[kSize], &memory[kSize]);
  EXPECT_FALSE(watches.unchanged(weights, 0));
}

TEST(WeightWatching, AStorageMovedToSharedMemoryIsChecksummed) {
  const ScratchFolder folder;
  const std::string path = (folder / "shared").string();
  const Tensor other_process = torch::from_file(path, /*shared=*/true, 4).zero_();
  // As Python's share_memory_() does, this changes the memory and nothing else about the storage.
  const Tensor weight = torch::ones({4});
  weight.storage().set_data_ptr_noswap(
      at::MapAllocator::makeDataPtr(path, at::ALLOCATOR_MAPPED_SHARED, weight.nbytes(), nullptr));
  const WeightWatch watch(weight, false);
  EXPECT_TRUE(watch.unchanged(weight));
  other_process.add_(1);
  EXPECT_FALSE(watch.unchanged(weight));
}

TEST(WeightWatching, ACopyOnWriteTensorKeepsItsOwnHook) {
  const Tensor source = torch::ones({4});
  const Tensor weight = source._lazy_clone();
  const WeightWatch watch(weight, false);
  EXPECT_TRUE(watch.unchanged(weight));
  weight.add_(1);
  EXPECT_FALSE(watch.unchanged(weight));
  EXPECT_TRUE(torch::equal(source, torch::ones({4})));
}

TEST(WeightWatching, ItKeepsNoMemoryAliveAndLeavesNoHookBehind) {
  bool freed = false;
  float element = 0;
  const WeightWatch watch(torch::from_blob(&element, {1}, [&](void* /*data*/) { freed = true; }), false);
  EXPECT_TRUE(freed);

  const Tensor weight = torch::ones({4});
  EXPECT_TRUE(WeightWatch(weight, false).unchanged(weight));
  EXPECT_NO_THROW(weight._lazy_clone());
}

TEST(WeightWatching, OnlyACopyOnWriteFileMappingCountsAsPrivate) {
  const ScratchFolder folder;
  const std::string path = (folder / "weights").string();
  std::ofstream(path) << std::string(4096, 'x');
  const auto is_private = [](const Tensor& tensor) {
    return runtime::MappedFile::under(*tensor.storage().unsafeGetStorageImpl()) != nullptr;
  };
  EXPECT_TRUE(is_private(torch::from_file(path, /*shared=*/false, 1024)));
  EXPECT_FALSE(is_private(torch::from_file(path, /*shared=*/true, 1024)));
  EXPECT_FALSE(is_private(torch::ones({4})));
}

TEST(WeightWatching, AMappedFileThatIsCutShortIsAnErrorAndIsNotRead) {
  const ScratchFolder folder;
  const std::string path = (folder / "weights").string();
  std::ofstream(path) << std::string(1 << 16, 'x');
  const Tensors weights{torch::from_file(path, /*shared=*/false, 1 << 14)};
  const WeightWatches watches = watch_all(weights);
  std::filesystem::resize_file(path, 100);
  EXPECT_FALSE(watches.unchanged(weights, 0));
  EXPECT_TRUE(mentions(message_of<Error>([&] { watch_all(weights, &watches); }), "cut to 100 bytes"));
}

TEST(WeightWatching, MemoryIsExposedWhileItHasAnotherHolderWhoseLastWriteIsSeen) {
  for (const bool writes : {false, true}) {
    const Tensors weights{torch::randn({100'000})};
    Tensor holder = weights[0].data();
    auto* lent = holder.data_ptr<float>();
    const WeightWatches watches = watch_all(weights);
    EXPECT_TRUE(holds_for_a_rotation(watches, weights));
    EXPECT_TRUE(watches[0].is_exposed());
    if (writes) lent[50'000] += 1;
    holder.reset();
    EXPECT_EQ(watches.unchanged(weights, 0), !writes);
    EXPECT_EQ(holds_for_a_rotation(watches, weights), !writes);
    EXPECT_EQ(watches[0].is_exposed(), writes);
  }
}

TEST(WeightWatching, WeightsThatShareOneStorageDoNotExposeEachOther) {
  const Tensors weights = torch::randn({4, 100}).unbind();
  const WeightWatches watches = watch_all(weights);
  EXPECT_TRUE(watches.unchanged(weights, 0));
  for (std::size_t i = 0; i < weights.size(); ++i) EXPECT_FALSE(watches[i].is_exposed());
}

TEST(WeightWatching, AWriteThatBeganBeforeTheWatchShowsWhenItsOpEnds) {
  const Tensors weights{torch::randn({100'000})};
  auto* in_op = weights[0].data_ptr<float>();
  const WeightWatches watches = watch_all(weights);
  EXPECT_FALSE(watches[0].is_exposed());
  in_op[50'000] += 1;
  weights[0].unsafeGetTensorImpl()->bump_version();
  EXPECT_FALSE(watches.unchanged(weights, 0));
}

TEST(WeightWatching, ATripByAnotherThreadExposesTheMemoryAndOneByTheCallerDoesNot) {
  const Tensors weights{torch::randn({100'000})};
  const WeightWatches first = watch_all(weights);
  weights[0].add_(1);
  const WeightWatches second = watch_all(weights, &first);
  EXPECT_FALSE(second[0].is_exposed());

  float* in_op = nullptr;
  std::thread([&] { in_op = weights[0].data_ptr<float>(); }).join();
  const WeightWatches third = watch_all(weights, &second);
  EXPECT_TRUE(third[0].is_exposed());
  in_op[50'000] += 1;
  EXPECT_FALSE(third.unchanged(weights, 0));
}

TEST(WeightWatching, AChangeWhileTheWeightsAreReadCountsEvenIfItIsTakenBack) {
  std::vector<float> memory(1000, 1);
  const Tensors weights{torch::from_blob(memory.data(), {1000})};
  const WeightWatches watches = watch_all(weights);
  memory[500] = 2;
  watches.end_reading(0);
  memory[500] = 1;
  EXPECT_FALSE(watches.unchanged(weights, 0));
}

TEST(WeightWatching, TheRotationGoesOnWhileAnotherWeightChangesOnEveryCall) {
  const Tensors weights{torch::randn({4}), torch::randn({100'000})};
  auto* earlier_pointer = weights[1].data_ptr<float>();
  const std::vector<std::size_t> positions{0, 1};
  auto watches = std::make_unique<WeightWatches>(weights, positions, false);
  const WeightWatch stale = (*watches)[1];
  earlier_pointer[50'000] += 1;
  for (std::size_t call = 0; call < WeightWatches::kCallsPerRotation; ++call) {
    weights[0].add_(1);
    EXPECT_FALSE(watches->unchanged(weights, 0));
    watches = std::make_unique<WeightWatches>(weights, positions, false, watches.get());
  }
  EXPECT_FALSE(stale.unchanged(weights[1], (*watches)[1]));
}

class WatchedWeights : public WrapperTest {
 protected:
  static Compiled warm_product_with(const Tensor& weight, const Tensor& x) {
    Compiled fast = kiln::compile(Unary([weight](const Tensor& input) { return torch::linear(input, weight); }));
    fast(x);
    fast(x);
    return fast;
  }
};

/// With a value in it, it lies in a private mapping of the program's own file.
std::array<float, 256 * 256> global_weight{1};

TEST_F(WatchedWeights, OneElementOfAGlobalArrayShowsInTheNextCall) {
  const Tensor weight = torch::from_blob(global_weight.data(), {256, 256});
  const Tensor x = torch::randn({8, 256});
  Compiled fast = warm_product_with(weight, x);
  const std::int64_t calls = explain(fast).compiled_calls;
  for (const std::size_t at : {1000, 30'000, 60'000}) {
    global_weight[at] += 5;
    const Tensor result = fast(x);
    EXPECT_TRUE(agree(result, torch::linear(x, weight.clone())));
  }
  EXPECT_TRUE(ran_compiled(fast, calls + 3));
}

TEST_F(WatchedWeights, ARewriteThroughAnEarlierPointerShowsAtOnceAndOneElementWithinARotation) {
  for (const bool rewrites : {true, false}) {
    const Tensor weight = torch::randn({256, 256}) / 16;
    weight[0].zero_();
    weight[255].zero_();
    const std::span<float> elements(weight.data_ptr<float>(), weight.numel());
    const Tensor x = torch::randn({8, 256});
    Compiled fast = warm_product_with(weight, x);
    const std::int64_t calls = explain(fast).compiled_calls;
    for (float& element : rewrites ? elements : elements.subspan(30'000, 1)) element *= -3;
    const std::int64_t needed = rewrites ? 1 : WeightWatches::kCallsPerRotation;
    Tensor result;
    for (std::int64_t call = 0; call < needed; ++call) result = fast(x);
    EXPECT_TRUE(agree(result, torch::linear(x, weight.clone())));
    EXPECT_TRUE(ran_compiled(fast, calls + needed));
  }
}

}  // namespace
}  // namespace kiln::testing
