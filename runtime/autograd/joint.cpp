#include "runtime/autograd/joint.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "compiler/ir/open_sizes.h"
#include "compiler/ir/placement.h"
#include "runtime/plan/interpreter.h"
#include "runtime/plan/tensors.h"
#include "runtime/record/draw_log.h"
#include "runtime/record/eligibility.h"
#include "runtime/record/interception.h"
#include "runtime/record/op_traits.h"
#include "runtime/record/recorder.h"

namespace kiln::runtime {
namespace {

using torch::autograd::Edge;
using torch::autograd::Node;
using torch::autograd::impl::gradient_edge;

/// Gives each op results of the foreseen sizes, and leaves their memory untouched. Only views are really made.
class Pretence final : public record::OpObserver {
 public:
  explicit Pretence(const Forecast& forecast) : forecast_(forecast), example_(*forecast.example) {}

  void on_op(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack, c10::function_ref<void()> run) override {
    const c10::FunctionSchema& schema = op.schema();
    if (schema.name() == "aten::detach" || record::role_of(schema) == record::OpTraits::Role::Ignored) return run();
    const std::vector<ir::TraceNode>& nodes = example_.trace.nodes;
    while (next_ < nodes.size() && nodes[next_].op == "aten::detach") ++next_;
    require(next_ < nodes.size() && nodes[next_].op == c10::toString(schema.operator_name()));
    const bool writes = !example_.nodes[next_].writes.empty();
    const ir::TraceNode& node = nodes[next_++];
    const bool returns_argument = !schema.returns().empty() && schema.returns().front().alias_info() != nullptr;
    if (!writes && (returns_argument || is_view(node))) return run();

    std::vector<c10::IValue> results;
    if (returns_argument) {
      require(node.results.size() == 1 && record::is_written(schema.arguments().front()));
      results.push_back(torch::jit::peek(stack, 0, schema.arguments().size()));
    }
    for (const ir::Argument& result : std::span(node.results).subspan(results.size()))
      results.push_back(made_up(result));
    // The recording leaves the workspace out, and autograd insists on one.
    if (schema.name() == "aten::mkldnn_rnn_layer") results.back() = results.front().toTensor().new_empty({0});
    torch::jit::drop(stack, schema.arguments().size());
    std::ranges::move(results, std::back_inserter(stack));
  }

 private:
  static void require(bool condition) {
    if (!condition) throw record::Untraceable("its ops depend on the sizes");
  }

  [[nodiscard]] bool is_view(const ir::TraceNode& node) const {
    const auto storage_of = [&](const ir::Argument& argument) {
      ir::StorageId storage = -1;
      for_each_value(argument, [&](ir::ValueId id) { storage = example_.values[id].storage; });
      return storage;
    };
    return !node.arguments.empty() && !node.results.empty() && storage_of(node.results[0]) >= 0 &&
           storage_of(node.results[0]) == storage_of(node.arguments[0].value);
  }

  [[nodiscard]] c10::IValue made_up(const ir::Argument& result) const {
    if (std::holds_alternative<std::monostate>(result.value)) return at::Tensor();
    if (const auto* flag = std::get_if<bool>(&result.value)) return *flag;
    const auto* ref = std::get_if<ir::ValueRef>(&result.value);
    require(ref != nullptr);
    ir::ObservedValue value = example_.values[ref->id];
    const ir::Dims order = ir::Placement::of(value.layout).dimension_order();
    value.layout.sizes = ir::specialize(forecast_.symbolic->sizes[ref->id], forecast_.symbols).value();
    std::int64_t stride = 1;
    for (const std::int64_t d : std::views::reverse(order)) {
      require(value.layout.sizes[d] >= 0);
      value.layout.strides[d] = std::exchange(stride, stride * std::max<std::int64_t>(value.layout.sizes[d], 1));
    }
    return tensor_in(allocate_storage(value.layout.end() * size_of(value.dtype)), value);
  }

  Forecast forecast_;
  const ir::Recording& example_;
  std::size_t next_ = 0;
};

std::vector<at::Tensor> stand_ins_for(std::span<const at::Tensor> sources, const Derivation& derivation) {
  std::vector<at::Tensor> stand_ins;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const bool is_copied = derivation.sources[i].is_written || sources[i].is_inference();
    const at::Tensor& one = stand_ins.emplace_back(is_copied ? copy_of(sources[i]) : sources[i].tensor_data());
    if (derivation.sources[i].needs_gradient) one.set_requires_grad(true);
  }
  return stand_ins;
}

std::set<const Node*> nodes_behind(const std::vector<Edge>& roots) {
  std::set<const Node*> found;
  std::vector<Edge> pending = roots;
  while (!pending.empty()) {
    const Node* node = pending.back().function.get();
    pending.pop_back();
    if (node != nullptr && found.insert(node).second)
      pending.insert(pending.end(), node->next_edges().begin(), node->next_edges().end());
  }
  return found;
}

bool writes_outside(const ir::Recording& recording, std::size_t first_node) {
  const auto is_outside = [&](ir::ValueId id) { return recording.storages[recording.values[id].storage].anchor >= 0; };
  return std::ranges::any_of(std::span(recording.nodes).subspan(first_node), [&](const ir::ObservedNode& node) {
    return std::ranges::any_of(node.writes, is_outside);
  });
}

/// One run of both passes, under a recorder.
class JointRun {
 public:
  JointRun(const Derivation& derivation, std::span<const at::Tensor> sources)
      : derivation_(derivation),
        sources_(stand_ins_for(sources, derivation)),
        recorder_(sources_, {.level = record::Level::BelowAutograd}) {}

  Joint record(const ir::Trace& trace, const std::vector<bool>& seeded, const Forecast* forecast) && {
    recorder_.run([&] {
      std::optional<Pretence> pretence;
      std::optional<record::Interception> pretending;
      if (forecast != nullptr) pretending.emplace(pretence.emplace(*forecast));
      forward(trace, seeded);
      backward();
    });
    record::Findings found = recorder_.finish(outputs_);
    if (!found.refusal.empty()) return {found.refusal};
    joint_.recording = std::move(found.recording);
    if (writes_outside(joint_.recording, start_.node)) return {"it writes to a tensor that it did not make"};
    joint_.recording.backward = start_;
    joint_.captures = std::move(found.captures);
    // The recorder took the seeds for captures, in the order in which they were first used.
    std::vector<ir::Capture>& captures = joint_.recording.trace.captures;
    for (const at::Tensor& seed : seeds_) {
      const auto place =
          std::ranges::find_if(joint_.captures, [&](const at::Tensor& one) { return one.is_same(seed); });
      const auto capture = captures.begin() + (place - joint_.captures.begin());
      joint_.recording.trace.inputs.push_back(capture->value);
      captures.erase(capture);
      joint_.captures.erase(place);
    }
    for (ir::TensorId i = 0; i < std::ssize(captures); ++i) captures[i].tensor = i;
    return std::move(joint_);
  }

 private:
  void forward(const ir::Trace& trace, const std::vector<bool>& seeded) {
    const auto results = interpret(trace, sources_, {});
    if (!results) throw GuardMissed();
    for (std::size_t i = 0; i < results->size(); ++i) {
      const at::Tensor& result = (*results)[i];
      if (derivation_.outputs[i].is_delivered) outputs_.push_back(result);
      if (!seeded[i]) continue;
      roots_.push_back(gradient_edge(result));
      const record::Interception::Pause unrecorded;
      seeds_.push_back(at::ones_like(result));
    }
    // An output that is a further view, as from `.data`, must be made before the forward pass ends.
    for (at::Tensor& output : outputs_) recorder_.introduce(output);
    start_ = {recorder_.node_count(), sources_.size(), outputs_.size()};
  }

  void backward() {
    for (const at::Tensor& seed : seeds_) recorder_.introduce(seed);
    std::vector<Edge> targets;
    for (const at::Tensor& source : sources_) {
      if (source.requires_grad()) targets.push_back(gradient_edge(source));
    }
    const std::set<const Node*> reached = nodes_behind(roots_);
    for (const at::Tensor& source : sources_)
      joint_.is_reached.push_back(source.requires_grad() && reached.contains(gradient_edge(source).function.get()));
    const std::vector<at::Tensor> gradients = differentiate(roots_, seeds_, targets, false, false);
    const c10::NoGradGuard no_grad;
    auto gradient = gradients.begin();
    for (std::size_t i = 0; i < sources_.size(); ++i) {
      if (!sources_[i].requires_grad() || !(gradient++)->defined()) continue;
      // Laid out as its source and in memory of its own, it becomes a parameter's `.grad` without a copy.
      outputs_.push_back(at::empty_like(sources_[i]).copy_(gradient[-1]));
      joint_.differentiated.push_back(i);
    }
  }

  const Derivation& derivation_;
  std::vector<at::Tensor> sources_;
  record::Recorder recorder_;
  std::vector<at::Tensor> outputs_;
  std::vector<Edge> roots_;
  std::vector<at::Tensor> seeds_;
  ir::BackwardStart start_;
  Joint joint_;
};

}  // namespace

Joint record_joint(const ir::Trace& trace, const Derivation& derivation, std::span<const at::Tensor> sources,
                   const std::vector<bool>& seeded, const Forecast* forecast) {
  const auto is_custom = [](const ir::TraceNode& node) { return !node.op.starts_with("aten::"); };
  // Its derivative may be Python code, which nothing would guard.
  if (const auto custom = std::ranges::find_if(trace.nodes, is_custom); custom != trace.nodes.end())
    return {"it calls " + custom->op};
  const PlainAutograd plain;
  record::DrawLog draws;
  const auto rewind = c10::make_scope_exit([&] { draws.rewind(); });
  try {
    return JointRun(derivation, sources).record(trace, seeded, forecast);
  } catch (const record::Untraceable& reason) {
    return {reason.what()};
  }
}

std::vector<at::Tensor> differentiate(const std::vector<Edge>& roots, const std::vector<at::Tensor>& seeds,
                                      const std::vector<Edge>& targets, bool keeps_graph, bool creates_graph) {
  if (roots.empty() || targets.empty()) return std::vector<at::Tensor>(targets.size());
  return torch::autograd::Engine::get_default_engine().execute(roots, seeds, keeps_graph, creates_graph,
                                                               /*accumulate_grad=*/false, targets);
}

PlainAutograd::PlainAutograd() : hooks_were_off_(at::SavedTensorDefaultHooks::set_tracing(true)) {}

PlainAutograd::~PlainAutograd() { at::SavedTensorDefaultHooks::set_tracing(hooks_were_off_); }

}  // namespace kiln::runtime
