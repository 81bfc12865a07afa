#include "serialize/zip/reader.h"

#include <libdeflate.h>

#include <algorithm>
#include <memory>
#include <new>

#include "serialize/support/bytes.h"
#include "serialize/support/limits.h"
#include "serialize/support/text.h"
#include "serialize/zip/records.h"

namespace kiln::serialize {
namespace {

struct DirectoryPlace {
  std::uint64_t count = 0;
  std::uint64_t size = 0;
  std::uint64_t offset = 0;
};

void expect_record(ByteCursor& bytes, std::uint32_t signature, const char* what) {
  if (bytes.integer<std::uint32_t>() != signature) fail_damaged(std::string(what) + " is not where it should be");
}

DirectoryPlace read_end64(const Source& source, std::uint64_t offset) {
  const std::string record = source.read(offset, zip::kEnd64Bytes);
  ByteCursor bytes(record, "the zip's end record");
  expect_record(bytes, zip::kEnd64, "the zip's end record");
  bytes.take(28);  // Its own size, versions and disk numbers.
  return {bytes.integer<std::uint64_t>(), bytes.integer<std::uint64_t>(), bytes.integer<std::uint64_t>()};
}

DirectoryPlace find_directory(const Source& source) {
  constexpr std::uint64_t kLongestComment = 0xFFFF;
  const std::uint64_t tail_size = std::min(source.size(), zip::kEnd64LocatorBytes + zip::kEndBytes + kLongestComment);
  const std::string tail = source.read(source.size() - tail_size, tail_size);
  std::string signature;
  append_integers(signature, zip::kEnd);
  const std::size_t end =
      tail.size() < zip::kEndBytes ? std::string::npos : tail.rfind(signature, tail.size() - zip::kEndBytes);
  if (end == std::string::npos) {
    throw FormatError("it is cut short: it begins as a zip, but ends after " + std::to_string(source.size()) +
                      " bytes without the zip's directory. Copy or download it again");
  }
  if (end >= zip::kEnd64LocatorBytes) {
    ByteCursor locator(std::string_view(tail).substr(end - zip::kEnd64LocatorBytes), "the zip's end record");
    if (locator.integer<std::uint32_t>() == zip::kEnd64Locator) {
      locator.take(4);  // A disk number.
      return read_end64(source, locator.integer<std::uint64_t>());
    }
  }
  ByteCursor bytes(std::string_view(tail).substr(end), "the zip's end record");
  bytes.take(10);  // The signature and disk numbers.
  return {bytes.integer<std::uint16_t>(), bytes.integer<std::uint32_t>(), bytes.integer<std::uint32_t>()};
}

void read_wide_fields(ByteCursor extra, ZipEntry& entry) {
  while (extra.rest().size() >= 4) {
    const auto id = extra.integer<std::uint16_t>();
    ByteCursor field(extra.take(extra.integer<std::uint16_t>()), "a zip64 field");
    if (id != zip::kExtra64) continue;
    for (std::uint64_t* value : {&entry.size, &entry.stored_size, &entry.header_offset}) {
      if (*value == zip::kSee64) *value = field.integer<std::uint64_t>();
    }
    return;
  }
}

ZipEntry read_directory_entry(ByteCursor& bytes) {
  ZipEntry entry;
  expect_record(bytes, zip::kDirectoryEntry, "an entry of the zip's directory");
  bytes.take(4);  // Versions.
  const bool encrypted = (bytes.integer<std::uint16_t>() & 1) != 0;
  const auto method = bytes.integer<std::uint16_t>();
  bytes.take(4);  // The time.
  entry.checksum = bytes.integer<std::uint32_t>();
  entry.stored_size = bytes.integer<std::uint32_t>();
  entry.size = bytes.integer<std::uint32_t>();
  const auto name_size = bytes.integer<std::uint16_t>();
  const auto extra_size = bytes.integer<std::uint16_t>();
  const auto comment_size = bytes.integer<std::uint16_t>();
  bytes.take(8);  // The disk number and attributes.
  entry.header_offset = bytes.integer<std::uint32_t>();
  entry.name = bytes.take(name_size);
  read_wide_fields(ByteCursor(bytes.take(extra_size), "a zip entry's extra field"), entry);
  bytes.take(comment_size);

  entry.deflated = method == zip::kDeflated;
  if (encrypted || (method != zip::kStored && !entry.deflated)) {
    throw FormatError("its entry " + in_quotes(entry.name) +
                      " is encrypted, or compressed in another way than deflate. Unzip it and zip it with `zip -0 -r`");
  }
  if (!entry.deflated && entry.size != entry.stored_size) fail_damaged(in_quotes(entry.name) + " has two sizes");
  return entry;
}

std::uint32_t copy_stored(const Source& source, std::uint64_t offset, std::span<char> destination) {
  std::uint32_t checksum = 0;
  for (std::size_t done = 0; done < destination.size(); done += zip::kChunkBytes) {
    const std::span<char> chunk = destination.subspan(done, std::min(zip::kChunkBytes, destination.size() - done));
    source.read_into(offset + done, chunk);
    checksum = libdeflate_crc32(checksum, chunk.data(), chunk.size());
  }
  return checksum;
}

std::uint32_t copy_deflated(const Source& source, std::uint64_t offset, const ZipEntry& entry,
                            std::span<char> destination) {
  const std::string stored = source.read(offset, entry.stored_size);
  const std::unique_ptr<libdeflate_decompressor, void (*)(libdeflate_decompressor*)> inflater(
      libdeflate_alloc_decompressor(), libdeflate_free_decompressor);
  if (!inflater) throw std::bad_alloc();
  const libdeflate_result result = libdeflate_deflate_decompress(inflater.get(), stored.data(), stored.size(),
                                                                 destination.data(), destination.size(), nullptr);
  if (result != LIBDEFLATE_SUCCESS) fail_damaged(in_quotes(entry.name) + " cannot be decompressed");
  return libdeflate_crc32(0, destination.data(), destination.size());
}

void check_sum(const ZipEntry& entry, std::uint32_t checksum) {
  if (checksum == entry.checksum) return;
  if (entry.checksum == 0) {
    throw FormatError(
        "it was saved without checksums. Save it again after torch.serialization.set_crc32_options(True)");
  }
  fail_damaged(in_quotes(entry.name) + " does not match its checksum. Copy or download the file again");
}

}  // namespace

ZipReader::ZipReader(const Source& source) : source_(&source) {
  const DirectoryPlace place = find_directory(source);
  check_limit(place.count, limits::kZipEntries, "zip entries");
  check_limit(place.size, limits::kZipDirectoryBytes, "bytes of zip directory");
  const std::string directory = source.read(place.offset, place.size);
  ByteCursor bytes(directory, "the zip's directory");

  std::uint64_t stored_room = source.size();
  std::uint64_t inflated_room = limits::kInflationSlack + (limits::kInflationRatio * source.size());
  for (std::uint64_t i = 0; i < place.count; ++i) {
    const ZipEntry entry = read_directory_entry(bytes);
    if (entry.stored_size > stored_room) fail_damaged("its entries add up to more than its own size");
    if (entry.size > inflated_room) {
      throw FormatError("it would grow to more than " + std::to_string(limits::kInflationRatio) +
                        " times its size. If you trust it, unzip it and zip it with `zip -0 -r`");
    }
    stored_room -= entry.stored_size;
    inflated_room -= entry.size;
    if (!entries_.emplace(entry.name, entry).second) fail_damaged("it has two entries " + in_quotes(entry.name));
  }
}

std::uint64_t ZipReader::data_offset(const ZipEntry& entry) const {
  const std::string header = source_->read(entry.header_offset, zip::kLocalHeaderBytes);
  ByteCursor bytes(header, "a zip entry's header");
  expect_record(bytes, zip::kLocalHeader, "a zip entry's header");
  bytes.take(22);  // What the directory says too.
  std::uint64_t offset = entry.header_offset + zip::kLocalHeaderBytes;
  offset += bytes.integer<std::uint16_t>();  // The name.
  offset += bytes.integer<std::uint16_t>();  // The extra field.
  if (offset + entry.stored_size > source_->size()) fail_damaged(in_quotes(entry.name) + " would lie past its end");
  return offset;
}

void ZipReader::read_into(const ZipEntry& entry, std::span<char> destination) const {
  const std::uint64_t offset = data_offset(entry);
  check_sum(entry, entry.deflated ? copy_deflated(*source_, offset, entry, destination)
                                  : copy_stored(*source_, offset, destination));
}

void ZipReader::verify(const ZipEntry& entry, std::span<const char> bytes) {
  check_sum(entry, libdeflate_crc32(0, bytes.data(), bytes.size()));
}

std::string ZipReader::read(const ZipEntry& entry) const {
  std::string bytes(entry.size, '\0');
  read_into(entry, bytes);
  return bytes;
}

}  // namespace kiln::serialize
