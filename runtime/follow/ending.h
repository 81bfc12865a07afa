#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/autograd/differentiable.h"
#include "runtime/follow/operands.h"
#include "runtime/plan/build_failure.h"
#include "runtime/plan/plan.h"
#include "runtime/sizes/formulas.h"
#include "runtime/support/account.h"
#include "runtime/support/published.h"

namespace kiln::follow {

/// A plan for a segment, with what it takes to stay the same. At first that is every size, every scalar and every
/// tensor that is older than the call. Whatever is then seen to change becomes a symbol or an input.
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
    /// It stops counting at `kRunsThatSettle`.
    std::atomic<int> runs = 0;
    std::atomic<std::uint64_t> last_run = 0;
    runtime::Account::Loan loan = 0;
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
  /// Those that the plan was built for. With `formulas`, it serves others too.
  Extents extents;
  std::shared_ptr<const runtime::Formulas> formulas;
  std::shared_ptr<Usage> usage = std::make_shared<Usage>();

  static constexpr int kRunsThatSettle = 4;

  [[nodiscard]] bool serves(const Operands& operands) const;
  [[nodiscard]] bool serves_sizes_of(const Operands& operands) const;
  /// What the plan is run with.
  [[nodiscard]] c10::SmallVector<at::Tensor, 8> inputs_among(const Operands& operands) const;
  [[nodiscard]] ir::Shape symbols_in(const Operands& operands) const;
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
  /// How a segment that ended here without a plan stands to the earlier ones.
  struct Sighting {
    std::int64_t count = 0;
    /// Of those since it last got a plan.
    std::int64_t recent_count = 0;
    bool repeats_sizes = false;
    bool has_other_sizes = false;
  };

  [[nodiscard]] std::shared_ptr<const Knowledge> knowledge() const { return knowledge_.load(); }
  void want(std::int32_t cell);
  Sighting note_sighting(const Operands& operands);
  /// It follows `note_sighting`. `last` is the op that the segments end with.
  [[nodiscard]] Proposal propose(const Operands& operands, const KnownOp& last) const;
  /// Either may be null.
  void replace(const Variant* old, const std::shared_ptr<const Variant>& variant);

  /// These take the place of variants where a result needs gradients.
  runtime::Differentiables differentiables;

 private:
  struct Run {
    ir::Shape integers;
    std::vector<Operands::Number> numbers;
  };

  void update(c10::function_ref<void(Knowledge&)> change);

  runtime::Published<Knowledge> knowledge_{std::make_shared<const Knowledge>()};
  /// These are guarded by `support::brief_lock` on this object. The runs have different sizes, and had no plan.
  std::int64_t sightings_ = 0;
  std::int64_t recent_sightings_ = 0;
  std::vector<Run> runs_;
};

}  // namespace kiln::follow
