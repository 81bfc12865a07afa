#include "python/binding/file_stream.h"

#include <algorithm>

namespace kiln::python {
namespace {

constexpr std::streamsize kChunkBytes = 1 << 20;

}  // namespace

void FileBuffer::rethrow() const {
  if (error_) std::rethrow_exception(error_);
}

std::streamsize FileBuffer::xsputn(const char* data, std::streamsize size) {
  std::streamsize written = 0;
  try {
    while (written < size && !error_) {
      const std::streamsize offered = std::min(size - written, kChunkBytes);
      const py::object taken = file_.attr("write")(py::bytes(data + written, offered));
      // A raw file may take less than it is offered, and some file objects return nothing.
      const std::streamsize count = taken.is_none() ? offered : taken.cast<std::streamsize>();
      if (count <= 0) break;
      written += std::min(count, offered);
    }
  } catch (const std::exception&) {
    error_ = std::current_exception();
  }
  return written;
}

FileBuffer::int_type FileBuffer::overflow(int_type character) {
  if (traits_type::eq_int_type(character, traits_type::eof())) return traits_type::not_eof(character);
  const char byte = traits_type::to_char_type(character);
  return xsputn(&byte, 1) == 1 ? character : traits_type::eof();
}

FileBuffer::int_type FileBuffer::underflow() {
  try {
    chunk_ = file_.attr("read")(kChunkBytes);
  } catch (const std::exception&) {
    error_ = std::current_exception();
    return traits_type::eof();
  }
  char* data = PyBytes_AS_STRING(chunk_.ptr());
  const Py_ssize_t size = PyBytes_GET_SIZE(chunk_.ptr());
  setg(data, data, data + size);
  return size == 0 ? traits_type::eof() : traits_type::to_int_type(*data);
}

}  // namespace kiln::python
