#pragma once

#include <kiln/error.h>

#include <cerrno>
#include <filesystem>
#include <string>
#include <system_error>
#include <utility>

namespace kiln::serialize {

/// The system refused to open, read or write a file. Python sees it as an `OSError`.
class FileError : public Error {
 public:
  FileError(const std::string& message, int number, std::filesystem::path path = {})
      : Error(message), number_(number), path_(std::move(path)) {}

  /// The `errno`.
  [[nodiscard]] int number() const { return number_; }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  int number_;
  std::filesystem::path path_;
};

/// Reports the failure of `action`, such as "reading it".
[[noreturn]] inline void fail_with_errno(const char* action, int number = errno) {
  throw FileError(std::string(action) + " failed: " + std::generic_category().message(number), number);
}

}  // namespace kiln::serialize
