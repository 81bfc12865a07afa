#pragma once

#include <string>
#include <string_view>

#include "serialize/pickle/object.h"
#include "serialize/zip/reader.h"

/// Each says what a file that kiln did not write is, and what to do with it.
namespace kiln::serialize {

/// For a file that is not a zip, from its first bytes.
std::string describe_foreign_bytes(std::string_view start);
/// For a zip without a pickle.
std::string describe_foreign_zip(const ZipReader::Entries& entries);
/// For what `torch.save` wrote.
std::string describe_foreign_pickle(const pickle::Object& root);
/// For what `torch::save` or `torch.jit.save` wrote.
std::string describe_foreign_archive();

}  // namespace kiln::serialize
