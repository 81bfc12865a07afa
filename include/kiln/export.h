#pragma once

/// Marks a public name. Everything else in the library, LLVM included, is hidden.
#define KILN_API __attribute__((visibility("default")))
