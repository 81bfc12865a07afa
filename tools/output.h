#pragma once

#include <c10/util/StringUtil.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "serialize/support/text.h"

namespace kiln::tools {

/// Prints its parts as one line, whatever the names in them hold.
void print_line(const auto&... parts) { std::cout << serialize::printable(c10::str(parts...)) << '\n'; }

/// In ASCII, since JSON lets some control characters through as they are.
inline void print_json(const nlohmann::json& value) {
  std::cout << value.dump(2, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace) << '\n';
}

}  // namespace kiln::tools
