#pragma once

#include <string>
#include <string_view>

namespace kiln::serialize {

bool is_utf8(std::string_view text);

/// `text` with `\xNN` for each byte that a terminal could take as a command, or that is not UTF-8.
std::string printable(std::string_view text);

/// A name from a file, for a message: printable, cut short if long, in quotes.
std::string in_quotes(std::string_view name);

}  // namespace kiln::serialize
