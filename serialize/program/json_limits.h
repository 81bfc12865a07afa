#pragma once

#include <string_view>

namespace kiln::serialize {

/// Throws `FormatError` for anything but JSON within the limits on a program. It builds no tree, so it comes first.
void check_json_limits(std::string_view text);

}  // namespace kiln::serialize
