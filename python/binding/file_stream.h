#pragma once

#include <exception>
#include <streambuf>

#include "python/binding/torch_bridge.h"

namespace kiln::python {

/// A Python binary file object as a stream buffer that cannot seek. It needs the GIL. Where the file raises, the stream
/// fails and the error waits in `rethrow`, since it could not pass through the zip library.
class FileBuffer final : public std::streambuf {
 public:
  explicit FileBuffer(py::handle file) : file_(file) {}

  void rethrow() const;

 protected:
  std::streamsize xsputn(const char* data, std::streamsize size) override;
  int_type overflow(int_type character) override;
  int_type underflow() override;

 private:
  py::handle file_;
  py::bytes chunk_;
  std::exception_ptr error_;
};

}  // namespace kiln::python
