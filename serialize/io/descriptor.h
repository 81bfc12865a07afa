#pragma once

#include <unistd.h>

#include <filesystem>
#include <string>
#include <utility>

#include "serialize/io/file_error.h"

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

}  // namespace kiln::serialize
