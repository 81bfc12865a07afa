#pragma once

#include <compare>
#include <cstdint>
#include <set>

namespace kiln::record {

/// Follows the default generator through a recorded run, since seeding it and setting its state are not ops.
class GeneratorWatch {
 public:
  GeneratorWatch();
  ~GeneratorWatch();
  GeneratorWatch(const GeneratorWatch&) = delete;
  GeneratorWatch& operator=(const GeneratorWatch&) = delete;

  /// Between ops: whether it was seeded or wound back since the last look. Another thread's draws are neither.
  [[nodiscard]] bool was_reset();
  /// After an op: whether it moved since the last look.
  bool moved();

 private:
  struct Position {
    std::uint64_t seed = 0;
    std::uint32_t block = 0;
    std::uint32_t next = 0;
    auto operator<=>(const Position&) const = default;
  };
  static Position position_now();

  Position last_;
  std::set<Position> earlier_;
};

}  // namespace kiln::record
