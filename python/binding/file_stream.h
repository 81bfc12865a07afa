#pragma once

#include <exception>
#include <streambuf>

#include "python/binding/torch_bridge.h"

namespace kiln::python {

/// A Python binary file object as a stream buffer, for `write` and `sgetn`. It needs the GIL. Where the file raises,
/// the stream fails and the error waits in `rethrow`, since it could not pass through the zip library.
class FileBuffer final : public std::streambuf {
 public:
  explicit FileBuffer(py::handle file) : file_(file) {}

  void rethrow() const;

 protected:
  std::streamsize xsputn(const char* data, std::streamsize size) override;
  int_type overflow(int_type character) override;
  int sync() override;
  std::streamsize xsgetn(char* data, std::streamsize size) override;
  /// A failure here only says that the file cannot seek.
  pos_type seekoff(off_type offset, std::ios::seekdir from, std::ios::openmode mode) override;
  pos_type seekpos(pos_type position, std::ios::openmode mode) override;

 private:
  py::handle file_;
  std::exception_ptr error_;
};

}  // namespace kiln::python
