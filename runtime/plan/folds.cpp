#include "runtime/plan/folds.h"

#include <algorithm>
#include <utility>

#include "compiler/ir/text.h"
#include "runtime/support/fork_safety.h"

namespace kiln::runtime {

std::shared_ptr<PlanMemory> make_plan_memory(std::shared_ptr<PhaseTimes> times) {
  auto memory = std::make_shared<PlanMemory>();
  memory->times = std::move(times);
  return memory;
}

void Folds::add(const ir::Graph& graph, Executable executable, const std::vector<Anchor>& anchors) {
  Fold fold{std::move(executable)};
  bool is_self_contained = true;
  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    ir::Node node = graph[id];
    if (auto* source = std::get_if<ir::Source>(&node.op)) {
      // Another plan numbers its storages differently.
      const std::size_t position = anchors[std::exchange(source->storage, 0)].position;
      fold.weights.push_back(std::ranges::find(positions_, position) - positions_.begin());
      if (fold.weights.back() == positions_.size()) positions_.push_back(position);
      if (is_lossless(source->encoding)) fold.lossless.emplace_back(position, source->encoding);
    }
    // An ATen node's op and arguments are in the trace.
    if (node.is<ir::Aten>()) is_self_contained = false;
    fold.recipe += ir::to_text(node) + ";";
  }
  if (!is_self_contained) fold.recipe.clear();
  folds_.push_back(std::move(fold));
}

std::shared_ptr<const Folds::Values> Folds::current(const CallArguments& call, PlanResult& result) const {
  std::shared_ptr<const Values> known = values_->load();
  if (known && known->watches.unchanged(call.captures, call.threads)) return known;

  const PhaseTimes::Span packing(*memory_->times, PhaseTimes::Phase::Pack);
  auto values = std::make_shared<Values>(call, positions_, frozen_weights_, known.get());
  values->folded.resize(folds_.size());
  for (std::size_t i = 0; known && i < folds_.size(); ++i) {
    if (is_fresh(*known->folded[i], folds_[i], call, values->watches)) values->folded[i] = known->folded[i];
  }
  // Stale values go before new ones are made, so that there is never a second packed copy.
  if (known) values_->replace(std::exchange(known, nullptr), nullptr);

  for (std::size_t i = 0; i < folds_.size(); ++i) {
    if (!values->folded[i]) values->folded[i] = find_or_compute(folds_[i], call, values->watches, result);
    if (!values->folded[i]) return nullptr;
    values->data.push_back(static_cast<char*>(values->folded[i]->storage.mutable_data()));
  }
  values->watches.end_reading(call.threads);
  values_->replace(values_->load(), values);
  return values;
}

bool Folds::is_fresh(const FoldedValue& value, const Fold& fold, const CallArguments& call,
                     const WeightWatches& watches) const {
  return std::ranges::equal(value.watches, fold.weights, [&](const WeightWatch& then, std::size_t weight) {
    return then.unchanged(call.captures[positions_[weight]], watches[weight]);
  });
}

std::shared_ptr<const FoldedValue> Folds::find_or_compute(const Fold& fold, const CallArguments& call,
                                                          const WeightWatches& watches, PlanResult& result) const {
  std::string key = fold.recipe;
  if (!key.empty()) {
    for (const std::size_t weight : fold.weights) {
      key += " " + std::to_string(reinterpret_cast<std::uintptr_t>(call.captures[positions_[weight]].const_data_ptr()));
    }
    std::shared_ptr<const FoldedValue> shared;
    {
      const auto lock = support::brief_lock(memory_.get());
      if (const auto entry = memory_->folds.find(key); entry != memory_->folds.end()) shared = entry->second.lock();
    }
    if (shared && is_fresh(*shared, fold, call, watches)) return shared;
  }

  const auto still_fits = [&](const auto& weight) { return fits(call.captures[weight.first], weight.second); };
  if (!std::ranges::all_of(fold.lossless, still_fits)) {
    result.status = PlanResult::Status::Outgrown;
    return nullptr;
  }
  auto value = std::make_shared<FoldedValue>();
  for (const std::size_t weight : fold.weights) value->watches.push_back(watches[weight]);
  // Its own arena, which is freed again: a fold may need far more than any call does.
  fold.executable.run(call, {}, *std::make_unique<ArenaPool>(), result,
                      [&](Outputs& outputs) { value->storage = std::move(outputs.front()); });
  if (!value->storage) return nullptr;

  if (!key.empty()) {
    const auto lock = support::brief_lock(memory_.get());
    auto& folds = memory_->folds;
    // Sweep when the table is about to grow, which keeps both its size and the sweeping in proportion to the living.
    if (folds.size() >= folds.bucket_count()) {
      std::erase_if(folds, [](const auto& entry) { return entry.second.expired(); });
      folds.reserve(2 * folds.size());
    }
    folds[key] = value;
  }
  return value;
}

}  // namespace kiln::runtime
