#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "runtime/engine/entry.h"

namespace kiln::runtime {

class Relatives;

/// Keeps a wrapper from tracing and compiling for calls that never come again. Many threads may use it at once.
class TraceBudget {
 public:
  /// How many sides of its value guards one signature may have.
  static constexpr std::size_t kMostSides = 6;

  explicit TraceBudget(Account& account) : account_(&account) {}

  void note_trace() { ++traces_; }
  void forgive();

  /// A training step's trace has served a call.
  void note_step_reused() { unused_steps_ = 0; }

  /// Whether a call that has no entry is worth tracing.
  bool admits(Call& call, const Relatives& relatives);
  /// These say whether a planned entry is worth its plan yet.
  bool compiles_at_first_sight(const Entry& fresh, bool sizes_vary);
  [[nodiscard]] bool compiles_when_it_recurs(const Entry& stored) const;

  /// Whether a run with this signature was given a second chance already. If not, it is noted.
  bool had_second_chance(const ir::Signature& signature);

  /// Whether an entry served enough calls before the model's state left it behind.
  static bool has_repaid_its_trace(const Entry& entry);
  /// The entry that takes the place of those that did not, where there are too many. Each pause is longer than the one
  /// before, so that a model which never settles comes to cost what eager does.
  static std::optional<Entry> pause_after(std::span<const Entry* const> outdated, const Entry* past_pause);

  /// True once in a while, so that what was given up on is tried again.
  bool is_time_to_retry();

  /// Follows whether the calls that miss every side of their value guards outnumber those that find one.
  void note_guards_held();
  void note_guards_missed();
  [[nodiscard]] bool guards_keep_missing() const;

 private:
  /// Counts recent calls by their hashes. One that takes another's place makes that one new again.
  class Memory {
   public:
    /// Whether it has now come so many times. It is then forgotten.
    bool has_come(std::size_t hash, std::uint32_t times);

   private:
    /// Each has a part of the hash above the count.
    std::array<std::atomic<std::uint32_t>, 4096> places_{};
  };

  bool admits_by_cost(Call& call, const Relatives& relatives);

  Account* account_;
  std::atomic<std::int64_t> unused_steps_ = 0;
  std::atomic<std::int64_t> traces_ = 0;
  std::atomic<std::int64_t> first_plans_ = 0;
  std::atomic<std::uint64_t> retries_asked_ = 0;
  std::atomic<std::int64_t> excess_misses_ = 0;
  Memory turned_away_;
  Memory second_chances_;
};

}  // namespace kiln::runtime
