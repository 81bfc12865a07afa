#include "serialize/zip/writer.h"

#include <libdeflate.h>

#include <algorithm>
#include <utility>

#include "serialize/support/bytes.h"
#include "serialize/zip/records.h"

namespace kiln::serialize {
namespace {

using std::uint16_t;
using std::uint32_t;
using std::uint64_t;

constexpr uint16_t kVersionWithZip64 = 45;
constexpr uint16_t kChecksumFollowsData = 1 << 3;
constexpr uint16_t kFirstOfJanuary1980 = (1 << 5) | 1;
constexpr uint16_t kPaddingExtra = 0x4246;
constexpr uint16_t kMostEntriesWithoutZip64 = 0xFFFF;

uint16_t length16(std::string_view bytes) { return static_cast<uint16_t>(bytes.size()); }
uint32_t saturated32(uint64_t value) { return static_cast<uint32_t>(std::min<uint64_t>(value, zip::kSee64)); }

/// The fields that a local header and a directory entry both begin with.
void append_entry_kind(std::string& record) {
  append_integers(record, kVersionWithZip64, kChecksumFollowsData, zip::kStored, uint16_t{0}, kFirstOfJanuary1980);
}

std::string local_header(std::string_view name, uint64_t size, uint64_t offset) {
  const bool large = size >= zip::kSee64;
  std::string extra;
  if (large) append_integers(extra, zip::kExtra64, uint16_t{16}, size, size);
  const uint64_t unpadded_end = offset + zip::kLocalHeaderBytes + name.size() + extra.size() + 4;
  const std::string padding((zip::kAlignment - (unpadded_end % zip::kAlignment)) % zip::kAlignment, '\0');
  append_integers(extra, kPaddingExtra, length16(padding));
  extra += padding;

  std::string record;
  append_integers(record, zip::kLocalHeader);
  append_entry_kind(record);
  append_integers(record, uint32_t{0}, saturated32(size), saturated32(size), length16(name), length16(extra));
  return record.append(name).append(extra);
}

std::string data_descriptor(uint64_t size, uint32_t checksum) {
  std::string record;
  append_integers(record, zip::kDataDescriptor, checksum);
  if (size >= zip::kSee64) {
    append_integers(record, size, size);
  } else {
    append_integers(record, saturated32(size), saturated32(size));
  }
  return record;
}

std::string directory_entry(std::string_view name, uint64_t size, uint64_t offset, uint32_t checksum) {
  std::string wide_fields;
  if (size >= zip::kSee64) append_integers(wide_fields, size, size);
  if (offset >= zip::kSee64) append_integers(wide_fields, offset);
  std::string extra;
  if (!wide_fields.empty()) append_integers(extra, zip::kExtra64, length16(wide_fields));
  extra += wide_fields;

  std::string record;
  append_integers(record, zip::kDirectoryEntry, kVersionWithZip64);
  append_entry_kind(record);
  append_integers(record, checksum, saturated32(size), saturated32(size), length16(name), length16(extra));
  record.append(10, '\0');  // No comment, the first disk, no attributes.
  append_integers(record, saturated32(offset));
  return record.append(name).append(extra);
}

std::string end_records(uint64_t count, uint64_t directory_offset, uint64_t directory_size) {
  const uint64_t directory_end = directory_offset + directory_size;
  std::string records;
  if (count >= kMostEntriesWithoutZip64 || directory_end >= zip::kSee64) {
    append_integers(records, zip::kEnd64, uint64_t{zip::kEnd64Bytes - 12}, kVersionWithZip64, kVersionWithZip64);
    append_integers(records, uint64_t{0}, count, count, directory_size, directory_offset);
    append_integers(records, zip::kEnd64Locator, uint32_t{0}, directory_end, uint32_t{1});
  }
  const auto count16 = static_cast<uint16_t>(std::min<uint64_t>(count, kMostEntriesWithoutZip64));
  append_integers(records, zip::kEnd, uint32_t{0}, count16, count16);
  append_integers(records, saturated32(directory_size), saturated32(directory_offset), uint16_t{0});
  return records;
}

}  // namespace

ZipWriter::ZipWriter(Sink sink) : sink_(std::move(sink)) { chunk_.reserve(zip::kChunkBytes); }

void ZipWriter::add(std::string_view name, std::string_view data) {
  const uint64_t offset = position_;
  append(local_header(name, data.size(), offset));
  const uint32_t checksum = append(data);
  append(data_descriptor(data.size(), checksum));
  directory_ += directory_entry(name, data.size(), offset, checksum);
  ++entry_count_;
}

void ZipWriter::finish() {
  const uint64_t offset = position_;
  append(directory_);
  append(end_records(entry_count_, offset, directory_.size()));
  sink_(chunk_);
}

uint32_t ZipWriter::append(std::string_view bytes) {
  position_ += bytes.size();
  uint32_t checksum = 0;
  while (!bytes.empty()) {
    const std::size_t start = chunk_.size();
    const std::string_view part = bytes.substr(0, zip::kChunkBytes - start);
    chunk_ += part;
    // Of the copy, so that it matches the file even while another thread trains the weights.
    checksum = libdeflate_crc32(checksum, &chunk_[start], part.size());
    bytes.remove_prefix(part.size());
    if (chunk_.size() == zip::kChunkBytes) {
      sink_(chunk_);
      chunk_.clear();
    }
  }
  return checksum;
}

}  // namespace kiln::serialize
