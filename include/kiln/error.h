#pragma once

#include <kiln/export.h>

#include <stdexcept>

namespace kiln {

/// The base of kiln's errors. An error of the model's own, such as an index out of range, keeps LibTorch's type.
class KILN_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A file is damaged, is not kiln's, or was written by a newer kiln.
class KILN_API FormatError : public Error {
 public:
  using Error::Error;
};

/// No stored trace fits a call, and there is no original to trace.
class KILN_API InputMismatch : public Error {
 public:
  using Error::Error;
};

/// A call would fall back to the original, and `Options::strict` forbids that.
class KILN_API NotTraceable : public Error {
 public:
  using Error::Error;
};

/// A stop was requested of a call's `std::stop_token`.
class KILN_API Cancelled : public Error {
 public:
  using Error::Error;
};

}  // namespace kiln
