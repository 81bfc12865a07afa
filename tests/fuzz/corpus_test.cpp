#include <gtest/gtest.h>

#include <filesystem>
#include <map>

#include "tests/fuzz/targets.h"
#include "tests/support/scratch_folder.h"

namespace kiln::fuzz {
namespace {

TEST(FuzzCorpus, EachInputIsAcceptedOrRefusedAsItsNameSaysAndNoCutOfItDoesHarm) {
  const std::map<std::string, bool (*)(std::string_view)> targets = {
      {"npy", npy}, {"pickle", pickle}, {"program", program}, {"zip", zip}};
  for (const auto& [name, target] : targets) {
    for (const auto& file : std::filesystem::directory_iterator(std::filesystem::path(KILN_CORPUS) / name)) {
      const std::string bytes = testing::read_file(file.path());
      EXPECT_EQ(target(bytes), file.path().filename().string().starts_with("valid")) << file.path();
      for (std::size_t size = 0; size < bytes.size(); size += 7) target(bytes.substr(0, size));
    }
  }
}

}  // namespace
}  // namespace kiln::fuzz
