#include "tools/saved_model.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>
#include <kiln/error.h>

#include <algorithm>
#include <iostream>
#include <map>
#include <numeric>

#include "compiler/ir/identical.h"
#include "compiler/ir/internal_error.h"
#include "compiler/ir/placement.h"
#include "runtime/api/compact.h"
#include "runtime/engine/layer_names.h"
#include "runtime/sizes/describe.h"
#include "runtime/sizes/ranges.h"
#include "serialize/allowlist.h"
#include "serialize/file.h"
#include "serialize/support/text.h"
#include "tools/conversion.h"
#include "tools/tensor_files.h"
#include "tools/trace_text.h"

namespace kiln::tools {
namespace {

using serialize::State;

class CallWithoutOriginal final : public runtime::Call {
 public:
  explicit CallWithoutOriginal(const PreparedCall& call)
      : Call(call.inputs, call.trace->signature.training), arguments_(&call.trace->signature.arguments) {}

  const ir::Tree& arguments() override { return *arguments_; }
  void run_original() override { throw ir::InternalError("a loaded model asked for its original"); }
  runtime::HostFindings end_trace() override { throw ir::InternalError("a loaded model asked for its original"); }
  void warn(const std::string& message) override { std::cerr << "warning: " << serialize::printable(message) << '\n'; }

 private:
  const ir::Tree* arguments_;
};

std::string list_signatures(const State& state, const std::vector<std::size_t>& traces) {
  std::string list;
  for (const std::size_t index : traces) {
    const ir::Signature& signature = state.traces[index]->signature;
    list += "\n  " +
            serialize::printable("trace " + std::to_string(index) + ": " + runtime::describe(*state.traces[index]) +
                                 "; its inputs are named " + listed(runtime::leaf_names(signature.arguments)));
  }
  return list;
}

void prefer_eval_mode(const State& state, std::vector<std::size_t>& traces) {
  const auto trains = [&](std::size_t index) {
    return std::ranges::count(state.traces[index]->signature.training, true) > 0;
  };
  if (!std::ranges::all_of(traces, trains)) std::erase_if(traces, trains);
}

at::ScalarType dtype_of(const ir::InputSpec& spec) { return static_cast<at::ScalarType>(spec.dtype); }

/// The tensors in the signature's order and still in their own dtypes, where they fit it once converted.
std::optional<std::vector<at::Tensor>> fit_inputs(const ir::GuardedTrace& guarded,
                                                  const std::vector<GivenTensor>& given) {
  const ir::Signature& signature = guarded.signature;
  std::vector<std::optional<std::string>> names(given.size());
  std::ranges::transform(given, names.begin(), &GivenTensor::name);
  const auto positions = assign_names(names, runtime::leaf_names(signature.arguments));
  if (!positions || given.size() != signature.inputs.size()) return std::nullopt;
  std::vector<at::Tensor> inputs(given.size());
  std::vector<at::Tensor> shapes(given.size());
  for (std::size_t i = 0; i < given.size(); ++i) {
    const std::size_t position = (*positions)[i];
    const at::ScalarType dtype = dtype_of(signature.inputs[position]);
    if (!is_same_kind(given[i].tensor.scalar_type(), dtype)) return std::nullopt;
    inputs[position] = given[i].tensor;
    shapes[position] = at::empty({}, dtype).expand(given[i].tensor.sizes());
  }
  return runtime::takes_shapes_of(guarded, shapes) ? std::optional(inputs) : std::nullopt;
}

/// Of the traces that take `given`, those for which the fewest of the tensors need converting.
std::vector<std::size_t> closest_traces(const State& state, const std::vector<std::size_t>& traces,
                                        const std::vector<GivenTensor>& given) {
  std::map<std::size_t, std::vector<std::size_t>> by_conversions;
  for (const std::size_t index : traces) {
    const auto inputs = fit_inputs(*state.traces[index], given);
    if (!inputs) continue;
    std::size_t conversions = 0;
    for (std::size_t i = 0; i < inputs->size(); ++i) {
      if ((*inputs)[i].scalar_type() != dtype_of(state.traces[index]->signature.inputs[i])) ++conversions;
    }
    by_conversions[conversions].push_back(index);
  }
  return by_conversions.empty() ? std::vector<std::size_t>() : by_conversions.begin()->second;
}

}  // namespace

std::vector<std::size_t> traces_to_consider(const State& state, std::optional<std::size_t> chosen) {
  if (state.traces.empty()) {
    throw Error("the file holds no trace. Call the compiled model once, or give it example inputs, before saving it");
  }
  if (chosen >= state.traces.size()) {
    throw Error("there is no trace " + std::to_string(*chosen) + "; the last is " +
                std::to_string(state.traces.size() - 1));
  }
  std::vector<std::size_t> traces(chosen ? 1 : state.traces.size());
  std::iota(traces.begin(), traces.end(), chosen.value_or(0));
  return traces;
}

State load_to_run(const CallOptions& options) {
  for (const std::string& op : options.allowed_ops) serialize::allow_op(op);
  State state = serialize::load(options.file, {serialize::backing_for(options.map, /*has_original=*/false)});
  const Options saved = state.options;
  state.options.compile_on_call = true;
  state.options.precision = options.precision.value_or(state.options.precision);
  if (!options.full_precision.empty()) state.options.full_precision = options.full_precision;
  runtime::check_new_options(state, saved);
  runtime::check_layer_names(state.options, runtime::weights_of(state.tensors));
  if (options.threads > 0) {
    at::set_num_threads(options.threads);
    state.options.threads = options.threads;
  }
  return state;
}

runtime::Outcome PreparedCall::operator()(runtime::Engine& engine) const {
  const auto default_dtype = static_cast<at::ScalarType>(trace->signature.default_dtype);
  if (c10::get_default_dtype_as_scalartype() != default_dtype) {
    c10::set_default_dtype(c10::scalarTypeToTypeMeta(default_dtype));
  }
  const std::optional<ir::DType>& autocast = trace->signature.autocast;
  if (autocast) at::autocast::set_autocast_dtype(at::kCPU, static_cast<at::ScalarType>(*autocast));
  at::autocast::set_autocast_enabled(at::kCPU, autocast.has_value());
  const c10::NoGradGuard no_grad;
  CallWithoutOriginal call(*this);
  return engine.call(call);
}

PreparedCall call_on_files(const State& state, const CallOptions& options) {
  const std::vector<std::size_t> considered = traces_to_consider(state, options.trace);
  std::vector<GivenTensor> given;
  std::vector<std::string> descriptions;
  for (const std::string& option : options.inputs) {
    for (const GivenTensor& array : read_arrays(TensorFile(option))) {
      given.push_back(array);
      descriptions.push_back(serialize::printable(array.name ? *array.name + ": " : "") +
                             describe_tensor(array.tensor));
    }
  }

  std::vector<std::size_t> fitting = closest_traces(state, considered, given);
  if (fitting.empty()) {
    throw InputMismatch("no trace takes the inputs given (" + listed(descriptions) +
                        "). Pass --input NAME=PATH for each input of one of:" + list_signatures(state, considered));
  }
  prefer_eval_mode(state, fitting);
  const auto& first = state.traces[fitting.front()];
  // Traces that differ only in strides, or in the side of a value guard, are the engine's to choose between.
  const auto is_another_call = [&](std::size_t index) {
    const ir::Signature& other = state.traces[index]->signature;
    return state.traces[index]->method != first->method ||
           !ir::identical(other.arguments, first->signature.arguments) ||
           !std::ranges::equal(other.inputs, first->signature.inputs, {}, dtype_of, dtype_of) ||
           other.training != first->signature.training || other.autocast != first->signature.autocast ||
           other.default_dtype != first->signature.default_dtype;
  };
  if (std::any_of(fitting.begin() + 1, fitting.end(), is_another_call)) {
    throw InputMismatch("several traces take these inputs. Choose one with --trace:" + list_signatures(state, fitting));
  }
  PreparedCall call{first, *fit_inputs(*first, given)};
  const std::vector<std::string> names = runtime::leaf_names(first->signature.arguments);
  for (std::size_t i = 0; i < names.size(); ++i) {
    call.inputs[i] = convert_input(call.inputs[i], dtype_of(first->signature.inputs[i]), names[i]);
  }
  return call;
}

PreparedCall call_on_made_up_inputs(const State& state, const CallOptions& options) {
  std::vector<std::size_t> traces = traces_to_consider(state, options.trace);
  prefer_eval_mode(state, traces);
  PreparedCall call{.trace = state.traces[traces.front()]};
  const at::Generator generator = at::detail::createCPUGenerator(0);
  for (const ir::InputSpec& spec : call.trace->signature.inputs) {
    const at::ScalarType dtype = dtype_of(spec);
    const at::Tensor values =
        (at::isFloatingType(dtype) ? at::randn(spec.sizes, generator) : at::ones(spec.sizes)).to(dtype);
    const bool can_have_strides = !ir::Placement::of({spec.sizes, spec.strides}).may_overlap_itself();
    call.inputs.push_back(can_have_strides ? values.new_empty_strided(spec.sizes, spec.strides).copy_(values) : values);
  }
  return call;
}

}  // namespace kiln::tools
