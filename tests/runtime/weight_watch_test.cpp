#include "runtime/plan/weight_watch.h"

#include <ATen/MapAllocator.h>

#include <algorithm>
#include <fstream>
#include <numeric>
#include <set>

#include "compiler/codegen/target.h"
#include "compiler/trace/checksum.h"
#include "compiler/trace/memory.h"
#include "runtime/plan/mappings.h"
#include "tests/runtime/support.h"
#include "tests/support/scratch_folder.h"

namespace kiln::testing {
namespace {

using runtime::WeightWatch;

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
  runtime::WeightWatches watches;
  watches.add(0, WeightWatch(weights[0], false), weights[0]);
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

TEST(Checksums, AreTheSameForEveryVectorWidthAndEveryDivision) {
  const std::int64_t widest = codegen::register_bytes(codegen::host_target());
  for (const std::int64_t size : {0, 1, 63, 64, 65, 4096, 4099, 30001}) {
    const Tensor data = torch::randint(256, {size + 1}, torch::kUInt8).slice(0, 1);
    const auto bytes = trace::bytes_of(data);
    for (std::int64_t width = 16; width <= widest; width *= 2) {
      std::uint64_t sum = 0;
      for (std::size_t part = 0; part < 3; ++part) sum += trace::checksum(bytes, width, {part, 3});
      EXPECT_EQ(sum, trace::checksum(bytes)) << size << " bytes, " << width << " at a time";
    }
  }
}

TEST(Checksums, ShowRearrangementsAndChangesOfSign) {
  // A row of the first is a fraction of a block, and one of the second is a whole block.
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
    for (const Tensor& variant : variants) sums.insert(trace::checksum(trace::bytes_of(variant)));
    EXPECT_EQ(sums.size(), variants.size());
  }
}

TEST(WeightWatching, WatchesThatAreAskedTogetherSeeAChangeInAnyPartOfAnyWeight) {
  constexpr std::int64_t kSize = 100'003;
  std::vector<float> memory(3 * kSize);
  std::iota(memory.begin(), memory.end(), 1.0F);
  std::vector<Tensor> weights;
  runtime::WeightWatches watches;
  for (std::size_t i = 0; i < 3; ++i) {
    weights.push_back(torch::from_blob(&memory[i * kSize], {kSize}));
    watches.add(i, WeightWatch(weights[i], false), weights[i]);
  }
  for (const int threads : {0, 1}) {
    for (const std::int64_t at : {std::int64_t{0}, kSize / 2, kSize - 1, kSize, 3 * kSize - 1}) {
      EXPECT_TRUE(watches.unchanged(weights, threads));
      memory[at] = -memory[at];
      EXPECT_FALSE(watches.unchanged(weights, threads));
      memory[at] = -memory[at];
    }
  }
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
    return runtime::is_privately_mapped(*tensor.storage().unsafeGetStorageImpl());
  };
  EXPECT_TRUE(is_private(torch::from_file(path, /*shared=*/false, 1024)));
  EXPECT_FALSE(is_private(torch::from_file(path, /*shared=*/true, 1024)));
  EXPECT_FALSE(is_private(torch::ones({4})));
}

}  // namespace
}  // namespace kiln::testing
