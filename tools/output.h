#pragma once

#include <iostream>
#include <nlohmann/json.hpp>
#include <string>

#include "serialize/text.h"

namespace kiln::tools {

/// Prints one line, whatever the names in it hold.
inline void print_line(const std::string& line) { std::cout << serialize::printable(line) << '\n'; }

/// In ASCII, since JSON lets some control characters through as they are.
inline void print_json(const nlohmann::json& value) {
  std::cout << value.dump(2, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace) << '\n';
}

}  // namespace kiln::tools
