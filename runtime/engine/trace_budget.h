#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>

#include "runtime/engine/entry.h"

namespace kiln::runtime {

/// Keeps a wrapper from tracing and compiling for calls that never come again. Many threads may use it at once.
class TraceBudget {
 public:
  /// How many sides of its value guards one signature may have.
  static constexpr std::size_t kMostSides = 6;
  static constexpr std::int64_t kMostTrainingTraces = 8;

  /// `memory` is how many plans the wrapper keeps, and so how many signatures are remembered.
  explicit TraceBudget(std::size_t memory) : memory_(memory) {}

  /// Each new entry is a debt, in proportion to its size, until it is used again. A training step's costs nothing.
  void borrow(const Entry& entry);
  void repay(const Entry& entry);
  void forgive();

  /// Whether a call that has no entry is worth tracing. In debt, only one whose signature came before is.
  bool admits(Call& call);
  /// Whether a run with this signature was given a second chance already. If not, it is noted.
  bool had_second_chance(const ir::Signature& signature);

  /// Whether an entry served enough calls before the model's state left it behind.
  static bool has_repaid_its_trace(const Entry& entry);
  /// The entry that takes the place of those that did not, where there are too many. Each pause is longer than the one
  /// before, so that a model which never settles comes to cost what eager does.
  static std::optional<Entry> pause_after(std::span<const Entry* const> outdated, const Entry* past_pause);

  /// True once in a while, so that what was given up on is tried again.
  bool is_time_to_retry(int doublings = 0);

  /// Follows whether the calls that miss every side of their value guards outnumber those that find one.
  void note_guards_held();
  void note_guards_missed();
  [[nodiscard]] bool guards_keep_missing() const;

 private:
  /// How many entries were made after the store had been refilled several times over.
  [[nodiscard]] std::uint64_t excess_entries() const;
  bool recall_or_note(std::deque<std::size_t>& recent, const ir::Signature& signature);

  std::size_t memory_;
  std::atomic<std::int64_t> debt_ = 0;
  std::atomic<std::uint64_t> entries_made_ = 0;
  std::atomic<std::uint64_t> retries_asked_ = 0;
  std::atomic<std::int64_t> excess_misses_ = 0;
  std::deque<std::size_t> turned_away_;
  std::deque<std::size_t> second_chances_;
};

}  // namespace kiln::runtime
