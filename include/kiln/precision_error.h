#pragma once

#include <kiln/export.h>

#include <iosfwd>
#include <string>
#include <vector>

namespace kiln {

/// What `Options::precision` does to the floating-point results of one call. It prints for a person.
struct KILN_API PrecisionError {
  struct Layer {
    /// As `Options::full_precision` takes it.
    std::string name;
    /// The results' relative error where this layer alone has the lower precision.
    double relative = 0;
  };
  /// The norm of the difference from the results in full precision, over the norm of those.
  double relative = 0;
  /// The largest difference in one element.
  double largest = 0;
  /// Those that add any error, from the one that adds most.
  std::vector<Layer> layers;
};

KILN_API std::ostream& operator<<(std::ostream& stream, const PrecisionError& error);

}  // namespace kiln
