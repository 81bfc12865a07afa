#include "serialize/io/mapped_storage.h"

namespace kiln::serialize {
namespace {

struct MappingShare {
  std::shared_ptr<char> mapping;
  Backing backing;
};

void release_share(void* share) { delete static_cast<MappingShare*>(share); }

}  // namespace

c10::DataPtr share_mapping(std::shared_ptr<char> mapping, std::uint64_t offset, Backing backing) {
  char* data = mapping.get() + offset;
  return {data, new MappingShare{std::move(mapping), backing}, release_share, c10::kCPU};
}

bool lies_in_snapshot(const c10::StorageImpl& storage) {
  const auto* share = storage.data_ptr().cast_context<MappingShare>(release_share);
  return share != nullptr && share->backing == Backing::Snapshot;
}

}  // namespace kiln::serialize
