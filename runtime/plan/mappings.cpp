#include "runtime/plan/mappings.h"

#include <cstdint>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>

namespace kiln::runtime {
namespace {

struct AddressRange {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  [[nodiscard]] bool contains(std::uintptr_t address) const { return begin <= address && address < end; }
};

std::optional<AddressRange> private_file_mapping_at(std::uintptr_t address) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::size_t dash = 0;
    const AddressRange range{std::stoull(line, &dash, 16), std::stoull(line.substr(dash + 1), nullptr, 16)};
    if (!range.contains(address)) continue;
    std::string field;
    std::string permissions;
    std::string inode;
    std::istringstream(line) >> field >> permissions >> field >> field >> inode;
    if (permissions.ends_with('p') && inode != "0") return range;
    break;
  }
  return std::nullopt;
}

}  // namespace

bool is_privately_mapped(c10::StorageImpl& storage) {
  // Reading the table takes a millisecond, and a model's weights mostly share one mapping. It stays in place for as
  // long as a storage that was found in it lives.
  struct KnownMapping {
    AddressRange range;
    c10::weak_intrusive_ptr<c10::StorageImpl> witness;
  };
  thread_local std::optional<KnownMapping> last;

  const auto address_of = [](const c10::StorageImpl& of) { return reinterpret_cast<std::uintptr_t>(of.data()); };
  if (last && last->range.contains(address_of(storage))) {
    if (const auto witness = last->witness.lock(); witness && last->range.contains(address_of(*witness))) return true;
  }
  const auto range = private_file_mapping_at(address_of(storage));
  if (!range) return false;
  last = {*range, c10::weak_intrusive_ptr(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage))};
  return true;
}

}  // namespace kiln::runtime
