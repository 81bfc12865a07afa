#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/follow/operands.h"
#include "runtime/plan/build_failure.h"
#include "runtime/plan/plan.h"
#include "runtime/support/published.h"

namespace kiln::follow {

/// A plan for a segment, with what it takes to stay the same. At first that is every scalar and every tensor that is
/// older than the call. Whatever is then seen to change becomes an input.
struct Variant {
  /// An operand that the plan may pack or fold.
  struct Weight {
    std::size_t position = 0;
    WeakStorage storage;
    std::int64_t offset = 0;
    /// Nothing for a parameter, which stays a weight however often it changes.
    std::optional<std::uint32_t> version;
  };
  struct Constant {
    std::size_t position = 0;
    std::int64_t bits = 0;
  };

  struct Usage {
    /// It stops counting at `kRunsThatRepay`.
    std::atomic<int> runs = 0;
    std::atomic<std::uint64_t> last_run = 0;
  };

  /// Positions are among the operands' tensors or numbers.
  std::vector<Weight> weights;
  std::vector<Constant> constants;
  std::vector<std::size_t> inputs;
  std::vector<std::size_t> parameters;
  /// The cells that the plan fills.
  std::vector<std::int32_t> outputs;

  /// One of the two is set. Without a plan, the segment runs op by op.
  std::shared_ptr<const runtime::Plan> plan;
  std::optional<runtime::BuildFailure> failure;
  std::vector<std::int64_t> symbols;
  std::shared_ptr<Usage> usage = std::make_shared<Usage>();

  static constexpr int kRunsThatRepay = 4;

  [[nodiscard]] bool serves(const Operands& operands) const;
};

/// What a wrapper knows of the segments that end with one op. Many threads may use it at once.
class Ending {
 public:
  struct Knowledge {
    /// The cells that were used after the segment. The others get no memory.
    std::vector<std::int32_t> wanted;
    std::vector<std::shared_ptr<const Variant>> variants;

    [[nodiscard]] std::shared_ptr<const Variant> variant_for(const Operands& operands) const;
  };
  /// A variant that would serve some operands, and the one whose place it is to take, if any.
  struct Proposal {
    Variant variant;
    std::shared_ptr<const Variant> replaced;
    /// Otherwise it has the plan of `replaced`, whose weights have made way for others.
    bool needs_plan = true;
  };

  [[nodiscard]] std::shared_ptr<const Knowledge> knowledge() const { return knowledge_.load(); }
  void want(std::int32_t cell);
  [[nodiscard]] Proposal propose(const Operands& operands) const;
  /// Either may be null.
  void replace(const Variant* old, const std::shared_ptr<const Variant>& variant);

  /// How often a segment has ended here without a plan.
  std::atomic<std::int64_t> sightings = 0;

 private:
  void update(c10::function_ref<void(Knowledge&)> change);

  runtime::Published<Knowledge> knowledge_{std::make_shared<const Knowledge>()};
};

}  // namespace kiln::follow
