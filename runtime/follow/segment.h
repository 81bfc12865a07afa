#pragma once

#include <ATen/core/ivalue.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/autograd/history.h"
#include "runtime/follow/ending.h"
#include "runtime/follow/op_tree.h"
#include "runtime/follow/operands.h"

namespace kiln::follow {

class Deferred;
class SegmentPlanner;

std::uint64_t number_a_call();

/// What the segments of one followed call share.
struct Occasion {
  SegmentPlanner* planner = nullptr;
  int threads = 0;
  /// Tells it from the other calls of the process.
  std::uint64_t call = number_a_call();
  bool is_recorded = false;
  /// Otherwise its ops run as they come, and it is compiled at any cost, as the first call of its kind or a warm-up is.
  bool defers = true;
  bool is_warm_up = false;
  bool may_compile = true;
  /// Calls like it have come at other sizes, so a plan for its own alone would likely be wasted.
  bool sizes_vary = false;
  /// Its results will be dropped, so they are computed only if they are still there when the follower ends.
  bool is_probe = false;
  /// A segment ends after each of these counts of ops, so that a clock which is read there includes their time.
  std::span<const std::int64_t> clock_reads;
  /// Asked between the steps of a plan. It throws to end the call.
  c10::function_ref<void()> check_for_interrupt = nullptr;
};

/// A run of deferred ops in one call, and the storages of their results, which are its *cells*.
///
/// One thread adds the ops. Any thread may make it close, by reaching for a result or by writing to an operand. It then
/// fills the cells that earlier calls went on to use, and keeps its operands for as long as another cell lives.
class Segment : public std::enable_shared_from_this<Segment> {
 public:
  struct Cell {
    WeakStorage storage;
    /// The tensor that it was made for.
    ir::ValueId value = 0;
    const KnownValue* known = nullptr;
    /// It has its elements, and whether it is wanted is known.
    bool is_done = false;
  };
  /// The history of a result that needs gradients. It leads nowhere until the segment is computed.
  struct Tapped {
    c10::intrusive_ptr<runtime::Tap> node;
    ir::ValueId value = 0;
    /// Whether anything can still give it a gradient or ask for one.
    [[nodiscard]] bool is_alive() const;
  };
  /// Why it closes.
  struct Cause {
    /// All cells that are alive will be needed.
    bool wants_all = false;
    bool ends_call = false;
    /// The arguments of the op inside which it closes.
    c10::ArrayRef<c10::IValue> arguments;
  };
  using Lock = std::unique_lock<std::recursive_mutex>;

  /// `occasion` lives until `detach`.
  Segment(std::shared_ptr<const OpTree> tree, const Occasion& occasion);
  ~Segment();
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  /// Makes `before_write` see it.
  void enlist();
  /// It lets go of the host's lock while it waits.
  [[nodiscard]] Lock lock() const;

  /// These take the lock themselves, and any thread may call them.
  void demand(std::int32_t cell);
  /// Computes whatever still depends on the storage.
  void stop_reading(const c10::StorageImpl* storage);
  /// The same in all threads' segments.
  static void before_write(const c10::StorageImpl& storage);
  /// Whether this thread is inside an op whose results the segment takes as they come.
  [[nodiscard]] bool is_running_an_op_here() const;

  [[nodiscard]] bool is_of_this_thread() const { return owner_ == std::this_thread::get_id(); }
  [[nodiscard]] bool belongs_to(const Occasion& occasion) const { return call_ == occasion.call; }

  /// These need the lock.
  [[nodiscard]] bool is_open() const { return is_open_; }
  void want(std::int32_t cell);
  void close(const Cause& cause);
  /// Closes it without a plan, having caught up.
  void abandon();
  /// Fills every cell that lives, op by op. Later ops of the segment then run as they come.
  void catch_up();
  /// Fills and wants every cell that still lives.
  void settle();
  /// Whether it is closed and has nothing left to compute or to learn.
  bool is_finished();
  /// Lets go of all that a finished segment holds, and of the lock.
  void release(Lock held);
  /// Ends its ties to the call. What is left is computed op by op, if it is ever needed.
  void detach() { occasion_ = nullptr; }
  /// Notes what the operands from `first` on hold now, once the segment has caught up.
  void checksum_operands(std::size_t first);

  /// `depth` is as for `Tap`.
  void add_tap(const at::Tensor& result, std::uint64_t depth);
  /// False where the model has done something with a result's history that later ops of the segment would not heed.
  [[nodiscard]] bool knows_history_of(const Deferred& result) const;

  const KnownOp* last = nullptr;
  Operands operands;
  std::vector<Cell> cells;
  /// In the order of their values. It is empty once the segment has been computed.
  std::vector<Tapped> taps;
  /// An op has needed gradients.
  bool trains = false;
  /// The ops so far have run as eager's do.
  std::atomic<bool> has_caught_up = false;
  /// An operand may change without a sign, so the segment ends with the op that reads it.
  bool reads_exposed_memory = false;
  bool ran_plan = false;
  bool lacked_plan = false;
  /// Why its plan could not be built, if that was so.
  std::string failure;

 private:
  void leave_list();
  [[nodiscard]] bool operands_kept_their_values();
  bool run_plan(const Variant& variant, const Cause& cause);
  void replay();
  [[nodiscard]] bool needs_history() const;
  [[nodiscard]] std::shared_ptr<runtime::Differentiable> subject_for(std::span<const std::int32_t> wanted,
                                                                     std::span<const ir::ValueId> tapped) const;
  bool run_joint_plan(std::span<const std::int32_t> wanted);
  std::vector<at::Tensor> replay_under_autograd(const ir::Trace& trace);
  void fill(std::int32_t cell, const at::Tensor& result);

  std::shared_ptr<const OpTree> tree_;
  const Occasion* occasion_;
  std::uint64_t call_;
  std::thread::id owner_ = std::this_thread::get_id();
  std::size_t shard_;
  /// A signal handler of the host's may run between the steps of a plan, and reach for a result.
  mutable std::recursive_mutex mutex_;
  bool is_open_ = true;
  /// Beside the operands' tensors.
  std::vector<std::uint64_t> checksums_;
};

}  // namespace kiln::follow
