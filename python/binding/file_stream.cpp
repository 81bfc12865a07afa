#include "python/binding/file_stream.h"

#include <algorithm>
#include <cstdio>
#include <string_view>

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

int FileBuffer::sync() {
  try {
    if (!error_ && py::hasattr(file_, "flush")) file_.attr("flush")();
  } catch (const std::exception&) {
    error_ = std::current_exception();
  }
  return error_ ? -1 : 0;
}

std::streamsize FileBuffer::xsgetn(char* data, std::streamsize size) {
  std::streamsize done = 0;
  try {
    while (done < size && !error_) {
      const py::bytes chunk = file_.attr("read")(std::min(size - done, kChunkBytes));
      const std::size_t count = std::string_view(chunk).copy(data + done, size - done);
      if (count == 0) break;
      done += static_cast<std::streamsize>(count);
    }
  } catch (const std::exception&) {
    error_ = std::current_exception();
  }
  return done;
}

FileBuffer::pos_type FileBuffer::seekoff(off_type offset, std::ios::seekdir from, std::ios::openmode /*mode*/) {
  try {
    if (!file_.attr("seekable")().cast<bool>()) return -1;
    file_.attr("seek")(offset, from == std::ios::beg ? SEEK_SET : from == std::ios::cur ? SEEK_CUR : SEEK_END);
    return file_.attr("tell")().cast<off_type>();
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return -1;
  }
}

FileBuffer::pos_type FileBuffer::seekpos(pos_type position, std::ios::openmode /*mode*/) {
  try {
    file_.attr("seek")(static_cast<off_type>(position));
    return position;
  } catch (const std::exception&) {
    error_ = std::current_exception();
    return -1;
  }
}

}  // namespace kiln::python
