#pragma once

#include <kiln/options.h>

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/autograd/joint_planner.h"
#include "runtime/follow/segment.h"

namespace kiln::follow {

/// Keeps the segments that one wrapper has met, and builds plans for those that come again. Many threads may use it.
class SegmentPlanner {
 public:
  SegmentPlanner(const Options& options, std::shared_ptr<runtime::PlanMemory> memory, runtime::Account& account,
                 runtime::JointPlanner& joint_planner, std::function<void(const runtime::OpCounts&)> count_plan);

  /// The tree for a call that begins now. One that has grown too large makes way for an empty one.
  [[nodiscard]] std::shared_ptr<const OpTree> tree();
  void reset();
  /// A call may need a plan for each of its segments, so `max_plans` counts calls' worths of them.
  void note_segments_of_call(std::int64_t count);

  /// For a segment that closes and that no variant serves. Null where a plan is not yet worth its cost.
  std::shared_ptr<const Variant> variant_for(const Segment& segment, const std::shared_ptr<const OpTree>& tree,
                                             const Occasion& occasion, const Segment::Cause& cause);
  void note_run(const Variant& variant);
  [[nodiscard]] runtime::Account& account() const { return *account_; }
  [[nodiscard]] runtime::JointPlanner& joint_planner() const { return *joint_planner_; }

 private:
  /// A variant that counts against `Options::max_plans`.
  struct Kept {
    Ending* ending = nullptr;
    std::weak_ptr<const Variant> variant;
  };

  [[nodiscard]] bool is_due(const Ending& ending, const Ending::Sighting& sighting, const Segment& segment,
                            const Occasion& occasion, const Segment::Cause& cause) const;
  void build(Variant& variant, const Segment& segment);
  void keep(Ending& ending, const std::shared_ptr<const Variant>& variant);

  Options options_;
  std::shared_ptr<runtime::PlanMemory> memory_;
  runtime::Account* account_;
  runtime::JointPlanner* joint_planner_;
  std::function<void(const runtime::OpCounts&)> count_plan_;
  runtime::Published<OpTree> tree_;
  std::atomic<std::int64_t> most_segments_ = 1;
  /// It stops counting at the end of the first calls.
  std::atomic<int> calls_ = 0;
  /// Orders the variants by their last run.
  std::atomic<std::uint64_t> clock_ = 0;
  /// Threads that meet a segment together build one plan between them.
  std::mutex building_;
  /// Under `building_`. The variants belong to `planned_tree_`.
  std::vector<Kept> kept_;
  std::weak_ptr<const OpTree> planned_tree_;
};

}  // namespace kiln::follow
