#pragma once

#include <kiln/error.h>

#include <cstdint>
#include <string>

namespace kiln::serialize {

[[noreturn]] inline void fail_damaged(const std::string& cause) { throw FormatError("the file is damaged: " + cause); }

/// `what` is a plural, such as "tensors".
inline void check_limit(std::uint64_t count, std::uint64_t limit, const char* what) {
  if (count > limit) {
    throw FormatError("it has more than " + std::to_string(limit) + " " + what + ", the limit of kiln's file format");
  }
}

}  // namespace kiln::serialize
