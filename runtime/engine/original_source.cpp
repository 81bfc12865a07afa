#include <kiln/error.h>

#include <algorithm>

#include "runtime/engine/declared.h"
#include "runtime/engine/like_refusals.h"
#include "runtime/engine/random_reads.h"
#include "runtime/engine/source.h"
#include "runtime/sizes/ranges.h"

namespace kiln::runtime {
namespace {

class OriginalSource final : public Source {
 public:
  explicit OriginalSource(Context& context) : context_(&context) {}

  Outcome reach(Call& call, const Store::Version& /*version*/, Serve serve, Serve /*restart*/) override {
    return serve(call);
  }

  Outcome run(Call& reached, c10::function_ref<Outcome()> count) override {
    // Under `strict`, the original must not run.
    Outcome outcome = count();
    reached.run_original();
    return outcome;
  }

  RecordedCall record(Call& reached, const Store::Version& version) override {
    const std::optional<RangeCheck> check = check_of_ranges(reached, version);
    RecordedCall recorded = reached.is_tentative() ? record_tentatively(reached, *version.weights)
                                                   : record_call(reached, *version.weights, nullptr);
    conclude(recorded, check);
    return recorded;
  }

  DryRun dry_run(Call& reached, Example example) override {
    const Store::VersionPtr version = context_->store.current();
    const std::optional<RangeCheck> check = check_of_ranges(reached, *version);
    DryRun run = runtime::dry_run(reached, context_->store, example);
    conclude(run.recorded, check);
    return run;
  }

  std::optional<Fallback> reason_not_to_trace(Call& call, const Candidates& candidates,
                                              const Store::Version& version) override {
    if (const DeclaredFor declared(call, version); declared.source == nullptr) {
      if (declared.outdated != nullptr) warn_of_outdated_ranges(call);
      if (declared.out_of_range != nullptr) {
        return Fallback{.reason = describe_misfit(*declared.out_of_range->trace.guarded, call.inputs())};
      }
    } else if (call.is_unguarded()) {
      return Fallback::for_lack_of_guards();
    }
    if (!context_->options.compile_on_call) return Fallback::for_lack_of_warm_up();
    return over_budget(call, candidates, version);
  }

  Relatives relatives_of(Call& call, const Store::Version& version) override {
    return DeclaredFor(call, version).source == nullptr ? Relatives(call, version) : Relatives();
  }

  const BoundTrace* declared_for(Call& call, const Store::Version& version) override {
    const Entry* declared = DeclaredFor(call, version).source;
    return declared != nullptr ? &declared->trace : nullptr;
  }

  std::string note(const Fallback& fallback) override {
    const bool is_new = context_->ledger.add_reason(fallback.reason);
    if (context_->options.strict && !fallback.is_expected()) {
      throw NotTraceable(context_->name + " cannot run compiled, because " + fallback.reason +
                         ". Turn the strict option off to run the original instead.");
    }
    if (!is_new || fallback.is_expected() || fallback.is_followed()) return {};
    return "kiln runs " + context_->name + " uncompiled, because " + fallback.reason + ".";
  }

 private:
  static std::optional<RangeCheck> check_of_ranges(Call& call, const Store::Version& version) {
    const Entry* declared = DeclaredFor(call, version).source;
    if (declared == nullptr) return std::nullopt;
    return RangeCheck(call, *declared, *version.weights);
  }

  void warn_of_outdated_ranges(Call& call) {
    if (has_told_of_change_.exchange(true)) return;
    call.warn(context_->name +
              " has changed since its dynamic sizes were declared, so kiln must trace or confirm each shape anew. Call "
              "kiln.reset, or compile it with dynamic_shapes again (in C++, declare the sizes again).");
  }

  /// Decides what is stored for the run.
  static void conclude(RecordedCall& recorded, const std::optional<RangeCheck>& check) {
    if (check && recorded.effect.empty()) recorded.replacement = check->confirmed_by(recorded);
    if (recorded.replacement) return;
    recorded.is_new_trace = true;
    if (recorded.met_no_tensor) {
      recorded.entry.service = Fallback::for_plain_data();
      recorded.may_settle = false;
    }
    if (recorded.entry.is_refused()) recorded.replacement = recorded.entry.hollow();
  }

  std::optional<Fallback> over_budget(Call& call, Candidates candidates, const Store::Version& version) {
    if (const Entry* refused = refused_for_random_reads(call, version)) return *refused->fallback();
    if (auto refusal = learn_from_like_refusals(call, version, candidates); refusal && !context_->options.strict)
      return refusal;
    if (auto pause = TraceBudget::pause_after(candidates.outdated, candidates.past_pause)) {
      auto replaced = candidates.outdated;
      replaced.push_back(candidates.past_pause);
      context_->store.replace(replaced, std::make_shared<const Entry>(*pause));
      return *pause->fallback();
    }
    const Relatives relatives = relatives_of(call, version);
    if (always_compiles(context_->options) || context_->budget.admits(call, relatives)) return std::nullopt;
    if (relatives.any()) return Fallback::for_new_sizes();
    const auto differs_in_scalars_alone = [&](const EntryPtr& entry) {
      return !call.inputs().empty() && !entry->trace.has_symbols() &&
             takes_shapes_of(*entry->trace.guarded, call.inputs());
    };
    if (std::ranges::none_of(version.entries, differs_in_scalars_alone)) return Fallback::for_changing_signatures();
    return Fallback::untraceable("its arguments' scalars keep changing; one that comes again is traced");
  }

  Context* context_;
  std::atomic<bool> has_told_of_change_ = false;
};

}  // namespace

std::unique_ptr<Source> make_original_source(Context& context) { return std::make_unique<OriginalSource>(context); }

}  // namespace kiln::runtime
