#pragma once

#include <c10/util/SmallVector.h>

#include <memory>
#include <span>

#include "runtime/follow/followed_run.h"
#include "runtime/follow/op_key.h"
#include "runtime/record/interception.h"

namespace kiln::follow {

/// Runs the user's code for one call, and defers its ops so that plans can do their work.
///
/// An op that the tree knows as the next of the open segment computes nothing. An op that it does not know runs as
/// eager's does and is learned, and so do the rest of its segment. An op that cannot be deferred runs at once, and
/// closes the segment only where it needs one of its results.
class Follower final : record::OpObserver {
 public:
  /// `occasion` and `inputs` outlive the follower.
  Follower(const Occasion& occasion, std::span<const at::Tensor> inputs, bool takes_footprint);

  /// A probe that was not finished leaves its results to be computed if they are ever needed.
  ~Follower() override { finish(/*may_compute=*/false); }
  Follower(const Follower&) = delete;
  Follower& operator=(const Follower&) = delete;

  /// Call it once. Afterwards every tensor has its elements, also where `model` throws, unless that is an interrupt or
  /// the call is a probe.
  FollowedRun run(c10::function_ref<void()> model);
  /// Follows `run` for a probe, and computes the results that are still there.
  void finish_probe() { finish(/*may_compute=*/true); }

  /// Computes all that this thread's call has deferred, if it is followed, and lets go of the operands.
  static void let_go_of_operands();

 private:
  using Stack = std::vector<c10::IValue>;
  /// Of an op's results. They are empty where they are the learned ones.
  using Layouts = std::span<const ir::Layout>;
  /// A tensor that an op made at once.
  struct Made {
    const c10::TensorImpl* tensor = nullptr;
    const c10::StorageImpl* allocation = nullptr;
    std::int64_t after = 0;
  };
  struct Recalled {
    const KnownOp* known = nullptr;
    /// False where the op cannot be deferred at all, or where only running it can tell its results' sizes.
    bool may_defer = true;
  };
  /// How far the open segment has come.
  struct Progress {
    ir::ValueId values = 0;
    ir::StorageId storages = 0;
    std::int64_t fresh_bytes = 0;
    std::int64_t saving = 0;
  };

  void on_op(const c10::OperatorHandle& op, Stack& stack, c10::function_ref<void()> run) override;
  void take_op(const c10::OperatorHandle& op, const OpFacts& facts, Stack& stack, c10::function_ref<void()> run);
  void note_backward_pass();
  bool follow_parts_of_dropout(Stack& stack);
  /// What the tree knows of the op, for which it may refine the key. It fills `layouts` where they are not the learned
  /// ones.
  Recalled recall(const c10::OperatorHandle& op, OpKey& key, c10::ArrayRef<c10::IValue> arguments,
                  std::vector<ir::Layout>& layouts) const;
  /// False where the op has yet to run.
  bool add_to_segment(const c10::OperatorHandle& op, const OpFacts& facts, Stack& stack, c10::function_ref<void()> run);
  bool defer(const KnownOp& known, const OpKey& key, Layouts layouts, const OpFacts& facts, Stack& stack,
             Segment::Lock lock);
  bool learn(const c10::OperatorHandle& op, const OpKey& key, const OpFacts& facts, Stack& stack,
             c10::function_ref<void()> run, Segment::Lock lock);
  void run_at_once(const c10::OperatorHandle& op, const OpFacts& facts, Stack& stack, c10::function_ref<void()> run);

  /// Makes `known` the segment's last op. Returns whether the segment must close inside it.
  bool append(const KnownOp& known, const OpKey& key);
  using Results = c10::SmallVector<c10::IValue, 2>;
  /// With `computed`, the op has run and the results take the storages of those.
  Results results_of(const KnownOp& known, const OpKey& key, Layouts layouts, c10::ArrayRef<c10::IValue> computed);
  void arm(const at::Tensor& operand);

  [[nodiscard]] Segment::Lock open_segment();
  void retire_segment();
  void settle_all();
  void finish(bool may_compute);

  [[nodiscard]] bool is_pending(const at::Tensor& tensor) const;
  [[nodiscard]] bool is_fresh(const at::Tensor& tensor) const;
  void add_to_footprint(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);
  void note_made(c10::ArrayRef<c10::IValue> results);

  const Occasion* occasion_;
  std::span<const at::Tensor> inputs_;
  FollowedRun tally_;
  /// The tally's, or null.
  Footprint* footprint_;
  std::shared_ptr<const OpTree> tree_;
  std::shared_ptr<Segment> segment_;
  Progress progress_;
  /// Closed segments in which a cell that has no elements, or that may yet be wanted, is alive.
  c10::SmallVector<std::shared_ptr<Segment>, 2> unfinished_;
  /// The storages that had no hook until the follower set one.
  c10::SmallVector<WeakStorage, 4> armed_;
  /// The latest ones, in a ring.
  c10::SmallVector<Made, 8> made_;
  std::size_t made_count_ = 0;
  std::int64_t ops_seen_ = 0;
  std::int64_t ops_learned_ = 0;
  int outer_backward_pass_;
  /// No op has had gradients enabled since a backward pass. Plans for an optimizer would pack weights on every step.
  bool is_past_backward_ = false;
  /// The op at hand is a part of one that the model called.
  bool is_within_op_ = false;
  /// The value of `ops_seen_` when the open segment got its last op.
  std::int64_t last_added_after_ = -1;
};

}  // namespace kiln::follow
