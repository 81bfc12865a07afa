#pragma once

#include <ATen/core/function_schema.h>
#include <kiln/report.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "runtime/plan/plan.h"
#include "runtime/support/shards.h"

namespace kiln::runtime {

/// A wrapper's counts for its `Report`. Many threads may keep it at once.
class Ledger {
 public:
  void count_trace() { ++traces_; }
  void count_compiled_call() { compiled_calls_.increment(); }
  void count_backward_pass() { backward_passes_.increment(); }
  void count_fallback_call() { ++fallback_calls_; }
  /// It counts as a compiled call too.
  void count_followed_call(const std::string& reason);
  /// Takes the ops that one followed call ran between its plans.
  void note_aten_ops(std::span<const c10::FunctionSchema* const> ops);
  void count_plan(const OpCounts& ops);
  /// Whether the reason is new.
  bool add_reason(const std::string& reason);

  [[nodiscard]] const std::shared_ptr<PhaseTimes>& times() const { return times_; }
  [[nodiscard]] Report report() const;

 private:
  ShardCounter compiled_calls_;
  ShardCounter followed_calls_;
  ShardCounter backward_passes_;
  /// A hash, which spares most calls the lock.
  std::atomic<std::size_t> last_follow_reason_ = 0;
  std::atomic<std::int64_t> traces_ = 0;
  std::atomic<std::int64_t> fallback_calls_ = 0;
  std::shared_ptr<PhaseTimes> times_ = std::make_shared<PhaseTimes>();
  /// The rest, under the ledger's brief lock.
  Report rest_;
};

}  // namespace kiln::runtime
