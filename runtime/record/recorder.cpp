#include "runtime/record/recorder.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DefaultDtype.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "runtime/record/arguments.h"
#include "runtime/record/autocast.h"
#include "runtime/record/autograd_watch.h"
#include "runtime/record/eligibility.h"
#include "runtime/record/generator_watch.h"
#include "runtime/record/interception.h"
#include "runtime/record/op_traits.h"
#include "runtime/record/padded_batches.h"
#include "runtime/record/trace_builder.h"
#include "runtime/record/undo_log.h"
#include "runtime/support/checksum.h"
#include "runtime/support/memory.h"

namespace kiln::record {
namespace {

constexpr const char* kRawAccess =
    "it takes a pointer to a tensor's memory, as data_ptr(), an accessor or numpy() does";

/// A tensor among the arguments of the op that is running.
struct Operand {
  at::Tensor tensor;
  ir::ValueId value = 0;
  Access access = Access::Read;
  /// Taken when the op asked for a mutable pointer that its schema does not announce. Many such ops only read.
  std::optional<std::uint64_t> checksum_before;
};

struct PendingOp {
  OpTraits traits;
  ir::TraceNode node;
  std::vector<Operand> operands;
};

/// Runs `step`, and turns what it throws as `Untraceable` into the first refusal of `findings`.
template <typename Step>
void refusing_into(Findings& findings, const Step& step) {
  if (!findings.refusal.empty()) return;
  try {
    step();
  } catch (const Untraceable& reason) {
    findings.refusal = reason.what();
    findings.may_settle = dynamic_cast<const Unsettled*>(&reason) != nullptr;
  }
}

}  // namespace

class Recorder::Impl final : public Interception::Recording {
 public:
  Impl(std::span<const at::Tensor> inputs, Settings settings)
      : settings_(std::move(settings)), builder_(inputs, settings_.state) {}

  void run(c10::function_ref<void()> model) {
    refusing_into(findings_, [&] { builder_.begin(); });
    const Interception interception(*this, settings_.level);
    model();
    padded_batches_.clear();
    refusing_into(findings_, [&] {
      check_surroundings();
      if (autocast_dtype() != autocast_) throw Untraceable("it leaves autocast changed");
    });
  }

  Findings finish(std::span<const at::Tensor> outputs) {
    refusing_into(findings_, [&] {
      for (const at::Tensor& output : outputs) check_output(output);
      findings_ = builder_.finish(outputs);
      findings_.recording.trains = is_below_autograd();
      findings_.differentiable = !is_below_autograd() && autograd_.is_replayable(outputs);
      findings_.has_spent_history = is_below_autograd() && autograd_.is_spent(outputs);
      findings_.ran_custom_function = autograd_.ran_custom_function();
    });
    return std::move(findings_);
  }

  [[nodiscard]] const TraceBuilder& builder() const { return builder_; }

  [[nodiscard]] std::int64_t references_to(const void* tensor) const {
    const auto is_it = [&](const at::Tensor& one) { return one.unsafeGetTensorImpl() == tensor; };
    return std::ranges::count_if(settings_.state, is_it) + std::ranges::count_if(builder_.captures(), is_it) +
           (running_ != nullptr ? std::ranges::count_if(running_->operands, is_it, &Operand::tensor) : 0);
  }

  void on_op(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack, c10::function_ref<void()> run) override {
    if (findings_.refusal.empty() && padded_batches_.stand_in_for(op, stack, run)) return;
    const c10::FunctionSchema& schema = op.schema();
    const auto arguments = torch::jit::last(stack, schema.arguments().size());
    PendingOp pending{traits_of(op, arguments)};
    if (settings_.undo != nullptr) settings_.undo->before_op(pending.traits, arguments);
    if (pending.traits.role == OpTraits::Role::Ignored) {
      run();
      return;
    }

    try {
      step([&] { before_op(pending, schema, arguments); });
      running_ = &pending;
      run();
      running_ = nullptr;
      const auto results = torch::jit::last(stack, schema.returns().size());
      if (settings_.undo != nullptr) settings_.undo->after_op(pending.traits, results);
      step([&] { after_op(pending, schema, results); });
    } catch (...) {
      // This counts only where the model catches the error, and then it has branched on what no guard sees.
      running_ = nullptr;
      step([&] { throw Untraceable("it catches an error of " + schema.name()); });
      throw;
    }
    autograd_.after_op();
  }

  void note_return() { autograd_.after_model(); }

  void introduce(const at::Tensor& tensor) {
    step([&] { builder_.value_of(tensor); });
  }

  /// These ops leave no sign below autograd.
  void on_outer_op(const c10::FunctionSchema& schema) override {
    const Role role = role_of(schema);
    if (role == Role::ResolveNeg) step([] { throw Untraceable("it reads values with tolist() or numpy()"); });
    if (role == Role::AssignsData) step([] { throw Untraceable("it assigns to a tensor's .data"); });
    if (is_steered_by_values(schema))
      step([&] { throw Untraceable("the values of its arguments choose the ops of " + schema.name()); });
  }

  void on_hidden_item(const at::Tensor& tensor) override {
    step([&] { builder_.guard_elements(tensor); });
  }

  void on_trip(const c10::StorageImpl& storage) override {
    if (!Interception::is_inside_op()) {
      if (builder_.values().watches(storage)) note_refusal([] { throw Untraceable(kRawAccess); });
    } else if (running_ != nullptr) {
      for (Operand& operand : running_->operands) {
        if (operand.access == Access::Read && operand.tensor.storage().unsafeGetStorageImpl() == &storage) {
          operand.checksum_before = support::checksum(support::bytes_of(operand.tensor));
        }
      }
    }
  }

 private:
  using Role = OpTraits::Role;

  [[nodiscard]] bool is_below_autograd() const { return settings_.level == Level::BelowAutograd; }

  template <typename Step>
  void note_refusal(const Step& work) {
    if (!findings_.refusal.empty()) return;
    refusing_into(findings_, work);
    if (findings_.refusal.empty() || !settings_.location) return;
    if (const std::string place = settings_.location(); !place.empty()) findings_.refusal += " (" + place + ")";
  }

  template <typename Step>
  void step(const Step& work) {
    note_refusal(work);
    // A storage has room for one hook, which the rest of a refused run may need: `_lazy_clone` does.
    if (!findings_.refusal.empty()) builder_.values().remove_tripwires();
  }

  /// What the model may have changed between two ops.
  void check_surroundings() {
    autograd_.before_op();
    if (const char* mode = active_mode()) throw Untraceable(std::string("it enters ") + mode);
    if (autograd_.in_backward()) {
      if (!is_below_autograd()) throw Untraceable("it runs a backward pass");
      autograd_.note_backward();
    }
    if (generator_.was_reset()) throw Untraceable("it seeds or rewinds the random generator");
    if (c10::get_default_dtype() != default_dtype_) throw Untraceable("it changes the default dtype");
  }

  /// What the model may have done to a tensor of its own since the op that made it.
  void check_computed(const at::Tensor& tensor) {
    if (!builder_.values().is_computed(tensor)) return;
    // `on_trip` hears only of this thread.
    if (builder_.values().has_tripped(tensor)) throw Untraceable(kRawAccess);
    if (tensor.requires_grad() && !tensor.is_view() && tensor.is_leaf()) autograd_.note_new_leaf();
  }

  void check_output(const at::Tensor& output) {
    if (const char* kind = unusual_kind(output)) throw Untraceable(std::string("it returns ") + kind);
    check_computed(output);
    if (!autograd_.began_enabled() && output.requires_grad() &&
        (builder_.values().is_computed(output) || enabled_gradients_)) {
      throw Untraceable("it enables gradients and returns a tensor that requires them");
    }
  }

  void before_op(PendingOp& pending, const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
    check_surroundings();
    const OpTraits& traits = pending.traits;
    if (traits.role == Role::AssignsData) throw Untraceable("it assigns to a tensor's .data");
    if (traits.role == Role::Unsupported) throw Untraceable("it calls " + schema.name());
    if (traits.role == Role::Literal && !builder_.values().find(arguments[0].toTensor())) {
      builder_.add_literal(arguments[0].toTensor());
    }

    pending.node.op = c10::toString(schema.operator_name());
    pending.node.grad_enabled = c10::GradMode::is_enabled() || !autograd_.began_enabled();
    enabled_gradients_ |= c10::GradMode::is_enabled();
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      Access access = Access::Read;
      if (const auto write = std::ranges::find(traits.writes, i, &OpTraits::Write::argument);
          write != traits.writes.end()) {
        access = write->declared ? Access::Write : Access::QuietWrite;
      }
      const auto name = [&](const at::Tensor& tensor) {
        pending.operands.push_back({tensor, builder_.value_of(tensor), access});
        check_computed(tensor);
        return pending.operands.back().value;
      };
      const c10::Argument& formal = schema.arguments()[i];
      const bool is_hidden = formal.name() == "workspace" && has_workspace(schema);
      pending.node.arguments.push_back(
          {formal.name(), is_hidden ? ir::Argument() : to_argument(arguments[i], *formal.real_type(), name)});
    }
    check_view(pending);
  }

  /// The compiler describes a view by its observed layout alone, which must therefore follow from the signature.
  void check_view(const PendingOp& pending) {
    if (pending.operands.empty()) return;
    const Operand& self = pending.operands.front();
    const ir::ValueId anchor = builder_.values().anchor_of(self.value);
    if (pending.traits.role == Role::SteeredView) builder_.guard_elements(pending.operands.back().tensor);
    if (pending.traits.role == Role::AbsoluteView && anchor >= 0) {
      throw Untraceable("it calls as_strided with a storage offset on an argument or a weight");
    }
    if (pending.traits.changes_metadata && builder_.is_external(self.tensor)) {
      throw Untraceable("it calls " + pending.node.op + " on an argument or a weight");
    }
  }

  void after_op(PendingOp& pending, const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> results) {
    const OpTraits& traits = pending.traits;
    ValueTable& values = builder_.values();
    const bool drew = generator_.moved();
    // These return their argument as it is, nearly always, and then need no node.
    const bool is_passed_on =
        (traits.role == Role::Literal || traits.role == Role::ResolveConj || traits.role == Role::ResolveNeg) &&
        results[0].toTensor().is_same(pending.operands[0].tensor);
    const bool reads_elements =
        std::exchange(previous_role_, traits.role) == Role::ResolveConj && traits.role == Role::ResolveNeg;
    if (!is_passed_on) add_node(pending, schema, results, traits.random || (traits.custom && drew));
    if (reads_elements) builder_.guard_elements(results[0].toTensor());
    for (const Operand& operand : pending.operands) values.rearm(operand.tensor);
  }

  void add_node(PendingOp& pending, const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> results,
                bool random) {
    ValueTable& values = builder_.values();
    std::vector<ir::ValueId> sources;
    sources.reserve(pending.operands.size());
    for (const Operand& operand : pending.operands) sources.push_back(operand.value);

    const bool views_each_source = results.size() == 1 && results[0].isTensorList() &&
                                   !pending.node.arguments.empty() &&
                                   std::holds_alternative<ir::Argument::List>(pending.node.arguments[0].value.value) &&
                                   results[0].toListRef().size() == sources.size();
    std::vector<ir::ValueId> defined;
    const auto define = [&](const at::Tensor& tensor) {
      // Arguments may share an allocation. Ops such as `meshgrid` give a view of each, in order.
      std::vector<ir::ValueId> likeliest_first = sources;
      if (views_each_source) std::swap(likeliest_first.front(), likeliest_first.at(defined.size()));
      return defined.emplace_back(values.add_result(tensor, likeliest_first));
    };
    for (std::size_t i = 0; i < results.size(); ++i) {
      const bool is_hidden = i == 3 && results.size() == 4 && has_workspace(schema);
      pending.node.results.push_back(is_hidden ? ir::Argument()
                                               : to_argument(results[i], *schema.returns()[i].real_type(), define));
    }
    // A loss is new on each step, so no guard on it would hold.
    if (is_below_autograd() && results.size() == 1 && results[0].isDouble())
      throw Untraceable("it reads a value with item()");

    check_filled(pending, defined);
    builder_.add_node(std::move(pending.node), {note_writes(pending), random});
    for (const ir::ValueId value : defined) {
      if (pending.traits.role == Role::Unfilled) values.region_of(value).unfilled = true;
      if (pending.traits.sizes_depend_on_values) builder_.guard_sizes(value);
    }
  }

  /// oneDNN's LSTM keeps notes for its backward pass in a form of its own, which the compiler has no use for.
  [[nodiscard]] bool has_workspace(const c10::FunctionSchema& schema) const {
    return is_below_autograd() && schema.name().starts_with("aten::mkldnn_rnn_layer");
  }

  /// Memory from `empty` that is read before any op wrote to it was filled in some way that the trace lacks.
  void check_filled(const PendingOp& pending, const std::vector<ir::ValueId>& defined) {
    if (pending.traits.role == Role::Unfilled || pending.traits.role == Role::ShapeOnly) return;
    ValueTable& values = builder_.values();
    for (const Operand& operand : pending.operands) {
      const auto shares_storage = [&](ir::ValueId result) {
        return values[result].storage == values[operand.value].storage;
      };
      if (values.region_of(operand.value).unfilled && operand.access == Access::Read && operand.tensor.numel() != 0 &&
          std::ranges::none_of(defined, shares_storage)) {
        throw Untraceable("it reads uninitialised memory");
      }
    }
  }

  std::vector<ir::ValueId> note_writes(const PendingOp& pending) {
    std::vector<ir::ValueId> writes;
    for (const Operand& operand : pending.operands) {
      Access access = operand.access;
      if (operand.checksum_before && !is_written_through_another(pending, operand) &&
          *operand.checksum_before != support::checksum(support::bytes_of(operand.tensor))) {
        access = Access::QuietWrite;
      }
      if (access == Access::Read) continue;
      ValueTable::Region& region = builder_.values().region_of(operand.value);
      region.access = std::max(region.access, access);
      region.unfilled = false;
      if (std::ranges::find(writes, operand.value) == writes.end()) writes.push_back(operand.value);
    }
    return writes;
  }

  static bool is_written_through_another(const PendingOp& pending, const Operand& operand) {
    return std::ranges::any_of(pending.operands, [&](const Operand& other) {
      return other.access != Access::Read && other.tensor.is_alias_of(operand.tensor);
    });
  }

  Settings settings_;
  TraceBuilder builder_;
  AutogradWatch autograd_;
  GeneratorWatch generator_;
  PaddedBatches padded_batches_;
  caffe2::TypeMeta default_dtype_ = c10::get_default_dtype();
  std::optional<ir::DType> autocast_ = autocast_dtype();
  /// Until `finish`, only its refusal is filled in.
  Findings findings_;
  PendingOp* running_ = nullptr;
  Role previous_role_ = Role::Ordinary;
  bool enabled_gradients_ = false;
};

Recorder::Recorder(std::span<const at::Tensor> inputs, Settings settings)
    : impl_(std::make_unique<Impl>(inputs, std::move(settings))) {}

Recorder::~Recorder() = default;

void Recorder::run(c10::function_ref<void()> model) { impl_->run(model); }

void Recorder::note_return() { impl_->note_return(); }

void Recorder::introduce(const at::Tensor& tensor) { impl_->introduce(tensor); }

std::size_t Recorder::node_count() const { return impl_->builder().node_count(); }

Findings Recorder::finish(std::span<const at::Tensor> outputs) { return impl_->finish(outputs); }

void Recorder::audit(Findings& findings, std::span<const at::Tensor> outputs, Audit audit) const {
  refusing_into(findings, [&] {
    impl_->builder().audit_origins(findings, outputs, audit.history_alive);
    if (audit.escapes) impl_->builder().audit_escapes(outputs);
  });
}

std::int64_t Recorder::references_to(const void* tensor) const { return impl_->references_to(tensor); }

bool Recorder::is_recording() { return Interception::is_recording(); }

}  // namespace kiln::record
