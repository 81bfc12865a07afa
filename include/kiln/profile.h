#pragma once

#include <kiln/export.h>

#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

namespace kiln {

/// Where the time of a call goes. Times and operations are means for one call. It prints for a person.
struct KILN_API Profile {
  struct Step {
    /// The source ops that it computes, such as "linear+gelu".
    std::string ops;
    /// Whether it is generated code, and not a call to ATen.
    bool generated = false;
    double seconds = 0;
    /// The floating-point operations of its matrix products and convolutions.
    double flops = 0;
    [[nodiscard]] double gflops_per_second() const { return seconds > 0 ? flops / seconds / 1e9 : 0; }
  };
  /// How many calls were timed.
  std::int64_t calls = 0;
  /// Of the whole call: the steps, the guards and any part that fell back to the original.
  double seconds = 0;
  /// In the order in which they run. It is empty where no plan ran.
  std::vector<Step> steps;

  /// The part of `seconds` that is spent in generated code, from 0 to 1.
  [[nodiscard]] double generated_share() const;
};

KILN_API std::ostream& operator<<(std::ostream& stream, const Profile& profile);

}  // namespace kiln
