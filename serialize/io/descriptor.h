#pragma once

#include <kiln/error.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <string>
#include <system_error>
#include <utility>

namespace kiln::serialize {

/// Owns a file descriptor, or the -1 of a failed `open`.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (is_open()) ::close(number_);
  }

  [[nodiscard]] bool is_open() const { return number_ >= 0; }
  [[nodiscard]] int number() const { return number_; }

 private:
  int number_;
};

/// The system would end a path at a null character, and so open another file.
inline void check_path(const std::filesystem::path& path) {
  if (path.empty()) throw Error("the path is empty");
  if (path.native().find('\0') != std::string::npos) throw Error("the path holds a null character");
}

/// Reports `errno` after `action`, such as "reading it".
[[noreturn]] inline void fail_with_errno(const char* action) {
  const int code = errno;
  throw Error(std::string(action) + " failed: " + std::generic_category().message(code));
}

}  // namespace kiln::serialize
