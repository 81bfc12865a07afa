#pragma once

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <span>

namespace kiln::testing {

/// Memory that begins or ends at a page which nothing may touch. It is full of NaNs, which a stray read would spread.
class FencedMemory {
 public:
  FencedMemory(std::size_t bytes, bool against_the_end) {
    const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
    const std::size_t fence = 256 * page;
    const std::size_t usable = (bytes + page - 1) / page * page;
    mapped_ = {static_cast<char*>(mmap(nullptr, usable + 2 * fence, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
               usable + 2 * fence};
    char* first = mapped_.data() + fence;
    EXPECT_TRUE(usable == 0 || mprotect(first, usable, PROT_READ | PROT_WRITE) == 0);
    std::memset(first, 0xff, usable);
    data_ = against_the_end ? first + usable - bytes : first;
  }
  ~FencedMemory() { munmap(mapped_.data(), mapped_.size()); }
  FencedMemory(const FencedMemory&) = delete;
  FencedMemory& operator=(const FencedMemory&) = delete;

  [[nodiscard]] char* data() const { return data_; }

 private:
  std::span<char> mapped_;
  char* data_ = nullptr;
};

}  // namespace kiln::testing
