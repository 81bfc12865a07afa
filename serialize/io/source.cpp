#include "serialize/io/source.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <istream>

#include "platform/system.h"
#include "serialize/support/errors.h"

namespace kiln::serialize {
namespace {

/// Calls `read_some`, which acts like `read(2)`, until `destination` is full or the bytes end. Returns their count.
template <typename ReadSome>
std::size_t fill(std::span<char> destination, const ReadSome& read_some) {
  std::size_t done = 0;
  while (done < destination.size()) {
    const auto count = read_some(destination.subspan(done), done);
    if (count == 0) break;
    if (count > 0) {
      done += static_cast<std::size_t>(count);
    } else if (errno != EINTR) {
      fail_with_errno("reading it");
    }
  }
  return done;
}

/// A zip's directory is at its end, so what cannot seek has to be kept whole. What does not begin as a zip is only
/// ever described from its first bytes, and may have no end (/dev/zero).
template <typename ReadSome>
Source read_to_end(const ReadSome& read_some) {
  constexpr std::size_t kStep = std::size_t{1} << 16;
  std::string bytes;
  std::size_t count = kStep;
  while (count == kStep && (bytes.empty() || bytes.starts_with("PK"))) {
    const std::size_t done = bytes.size();
    bytes.resize(done + kStep);
    count = fill(std::span(bytes).subspan(done), read_some);
    bytes.resize(done + count);
  }
  const std::size_t size = bytes.size();
  return {size, [bytes = std::move(bytes)](std::uint64_t offset, std::span<char> destination) {
            bytes.copy(destination.data(), destination.size(), offset);
          }};
}

std::shared_ptr<char> map_file(const Descriptor& file, std::uint64_t size) {
  void* address = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file.number(), 0);
  if (address == MAP_FAILED) return nullptr;
  return {static_cast<char*>(address), [size](char* start) { ::munmap(start, size); }};
}

}  // namespace

void Source::check_range(std::uint64_t offset, std::uint64_t count) const {
  if (offset > size_ || count > size_ - offset) fail_damaged("a part of it would lie past its end");
}

void Source::read_into(std::uint64_t offset, std::span<char> destination) const {
  check_range(offset, destination.size());
  copy_(offset, destination);
}

std::string Source::read(std::uint64_t offset, std::uint64_t count) const {
  check_range(offset, count);
  std::string bytes(count, '\0');
  copy_(offset, bytes);
  return bytes;
}

std::shared_ptr<char> Source::map() const { return map_file(file_, size_); }

std::shared_ptr<char> Source::map_snapshot() const {
  constexpr std::uint64_t kSpareCopies = 8;
  std::error_code failure;
  const std::filesystem::path folder = std::filesystem::canonical(path_, failure).parent_path();
  if (failure) return nullptr;
  const std::uint64_t room = std::filesystem::space(folder, failure).available;
  // Writing past the process's limit on a file's size would end it.
  rlimit limit{};
  if (failure || room / kSpareCopies < size_ || ::getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < size_)
    return nullptr;

  const Descriptor snapshot(platform::open_nameless_file(folder, S_IRUSR | S_IWUSR));
  const bool is_copied = platform::copy_contents(file_.number(), snapshot.number(), static_cast<off_t>(size_));
  return is_copied ? map_file(snapshot, size_) : nullptr;
}

Source open_source(const std::filesystem::path& path) {
  check_path(path);
  Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status{};
  if (!file.is_open() || ::fstat(file.number(), &status) != 0) fail_with_errno("opening it");
  if (S_ISDIR(status.st_mode)) {
    throw FormatError("it is a folder. Name the file that kiln saved; if this is that file unzipped, zip it again");
  }
  const int number = file.number();
  if (!S_ISREG(status.st_mode)) {
    return read_to_end([&](std::span<char> part, std::size_t) { return ::read(number, part.data(), part.size()); });
  }
  const auto copy = [number](std::uint64_t offset, std::span<char> destination) {
    const std::size_t count = fill(destination, [&](std::span<char> part, std::size_t done) {
      return ::pread(number, part.data(), part.size(), static_cast<off_t>(offset + done));
    });
    if (count != destination.size()) fail_damaged("it shrank while it was being read");
  };
  return {static_cast<std::uint64_t>(status.st_size), copy, std::move(file), path};
}

Source open_source(std::istream& stream) {
  if (stream.fail()) throw Error("the stream is not open, or an earlier read from it failed");
  std::streambuf& buffer = *stream.rdbuf();
  const std::streamoff start = buffer.pubseekoff(0, std::ios::cur, std::ios::in);
  const std::streamoff end = start < 0 ? start : std::streamoff(buffer.pubseekoff(0, std::ios::end, std::ios::in));
  const auto read_some = [&buffer](std::span<char> part, std::size_t /*done*/) {
    return buffer.sgetn(part.data(), std::ssize(part));
  };
  if (start < 0 || end < start) return read_to_end(read_some);
  const auto copy = [=, &buffer](std::uint64_t offset, std::span<char> destination) {
    const std::streamoff position = start + static_cast<std::streamoff>(offset);
    if (buffer.pubseekpos(position, std::ios::in) != position || read_some(destination, 0) != std::ssize(destination)) {
      throw Error("reading the stream failed");
    }
  };
  return {static_cast<std::uint64_t>(end - start), copy};
}

}  // namespace kiln::serialize
