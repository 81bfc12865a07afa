#pragma once

#include <string_view>

#include "serialize/contents.h"
#include "serialize/io/source.h"

namespace kiln::serialize {

/// Whether these are the first bytes of a safetensors file: the length of a JSON object, and then that object.
bool is_safetensors(std::string_view start);

/// Throws `FormatError` for a damaged file.
NamedTensors read_safetensors(const Source& source);

}  // namespace kiln::serialize
