#include "runtime/weight_watch.h"

#include <ATen/MapAllocator.h>

#include <fstream>

#include "runtime/mappings.h"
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
