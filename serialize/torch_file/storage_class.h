#pragma once

#include <c10/core/ScalarType.h>

#include <array>
#include <string>

namespace kiln::serialize {

/// The types that `torch.save` gives by a storage's class. Newer ones have no class: their storage is
/// `torch.storage.UntypedStorage`, and each tensor names its own dtype.
inline constexpr std::array kTypesWithStorageClass = {
    c10::kByte,  c10::kChar,   c10::kShort,        c10::kInt,           c10::kLong, c10::kHalf,
    c10::kFloat, c10::kDouble, c10::kComplexFloat, c10::kComplexDouble, c10::kBool, c10::kBFloat16};

/// Its name in the module `torch`.
inline std::string storage_class_of(c10::ScalarType dtype) { return std::string(c10::toString(dtype)) + "Storage"; }

}  // namespace kiln::serialize
