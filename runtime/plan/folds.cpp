#include "runtime/plan/folds.h"

#include <utility>

#include "compiler/ir/text.h"
#include "compiler/trace/fork_safety.h"

namespace kiln::runtime {
namespace {

bool is_fresh(const FoldedValue& value, const std::vector<std::size_t>& weights, const CallArguments& call) {
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (!value.watches[i].unchanged(call.captures[weights[i]])) return false;
  }
  return true;
}

}  // namespace

std::shared_ptr<PlanMemory> make_plan_memory() { return std::make_shared<PlanMemory>(); }

void Folds::add(const ir::Graph& graph, Executable executable, const std::vector<Anchor>& anchors) {
  Fold fold{std::move(executable)};
  bool is_self_contained = true;
  for (ir::NodeId id = 0; id < graph.size(); ++id) {
    ir::Node node = graph[id];
    if (auto* source = std::get_if<ir::Source>(&node.op)) {
      // Another plan numbers its storages differently.
      fold.weights.push_back(anchors[std::exchange(source->storage, 0)].position);
    }
    // An ATen node's op and arguments are in the trace.
    if (node.is<ir::Aten>()) is_self_contained = false;
    fold.recipe += ir::to_text(node) + ";";
  }
  if (!is_self_contained) fold.recipe.clear();
  folds_.push_back(std::move(fold));
}

std::shared_ptr<const Folds::Values> Folds::current(const CallArguments& call, PlanResult& result) const {
  std::shared_ptr<const Values> known;
  {
    const auto lock = trace::brief_lock(this);
    known = values_;
  }
  std::size_t fresh = 0;
  while (known && fresh < folds_.size() && is_fresh(*known->folded[fresh], folds_[fresh].weights, call)) ++fresh;
  if (known && fresh == folds_.size()) return known;

  // Stale values go before new ones are made, so that there is never a second packed copy.
  auto values = std::make_shared<Values>();
  values->folded.resize(folds_.size());
  for (std::size_t i = 0; known && i < folds_.size(); ++i) {
    if (i < fresh || (i > fresh && is_fresh(*known->folded[i], folds_[i].weights, call)))
      values->folded[i] = known->folded[i];
  }
  const auto replace = [&](std::shared_ptr<const Values> with) {
    const auto lock = trace::brief_lock(this);
    values_.swap(with);
    return with;
  };
  if (std::exchange(known, nullptr)) replace(nullptr);

  for (std::size_t i = 0; i < folds_.size(); ++i) {
    if (!values->folded[i]) values->folded[i] = find_or_compute(folds_[i], call, result);
    if (!values->folded[i]) return nullptr;
    values->data.push_back(static_cast<char*>(values->folded[i]->storage.mutable_data()));
  }
  replace(values);
  return values;
}

std::shared_ptr<const FoldedValue> Folds::find_or_compute(const Fold& fold, const CallArguments& call,
                                                          PlanResult& result) const {
  std::string key = fold.recipe;
  if (!key.empty()) {
    for (const std::size_t weight : fold.weights) {
      key += " " + std::to_string(reinterpret_cast<std::uintptr_t>(call.captures[weight].const_data_ptr()));
    }
    std::shared_ptr<const FoldedValue> shared;
    {
      const auto lock = trace::brief_lock(memory_.get());
      if (const auto entry = memory_->folds.find(key); entry != memory_->folds.end()) shared = entry->second.lock();
    }
    if (shared && is_fresh(*shared, fold.weights, call)) return shared;
  }

  auto value = std::make_shared<FoldedValue>();
  for (const std::size_t weight : fold.weights) value->watches.emplace_back(call.captures[weight], frozen_weights_);
  Outputs outputs;
  // Its own arena, which is freed again: a fold may need far more than any call does.
  fold.executable.run(call, {}, *std::make_unique<ArenaPool>(), outputs, result);
  if (outputs.empty()) return nullptr;
  value->storage = std::move(outputs.front());

  if (!key.empty()) {
    const auto lock = trace::brief_lock(memory_.get());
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
