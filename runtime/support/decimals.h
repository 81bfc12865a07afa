#pragma once

#include <iomanip>
#include <sstream>
#include <string>

namespace kiln::runtime {

/// `value` with `places` digits after the point, padded on the left to `width`. GCC 12 has no `std::format`.
inline std::string with_decimals(double value, int places, int width = 0) {
  return (std::ostringstream() << std::fixed << std::setprecision(places) << std::setw(width) << value).str();
}

}  // namespace kiln::runtime
