#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "serialize/io/atomic_file.h"

namespace kiln::serialize {

/// Streams an uncompressed zip of any size. It records no time, so equal entries give equal bytes.
///
/// LibTorch's `PyTorchStreamWriter` cannot take its place. That one checksums a tensor and then reads it again to write
/// it, so a save beside a thread that trains leaves a damaged file. `torch.load` never notices, but kiln's load does.
class ZipWriter {
 public:
  explicit ZipWriter(Sink sink);

  void add(std::string_view name, std::string_view data);
  /// Writes the directory. Without it, the sink has not been given a zip.
  void finish();

 private:
  /// Returns the checksum of `bytes`.
  std::uint32_t append(std::string_view bytes);

  Sink sink_;
  std::string chunk_;
  std::string directory_;
  std::uint64_t position_ = 0;
  std::uint64_t entry_count_ = 0;
};

}  // namespace kiln::serialize
