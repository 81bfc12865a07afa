#include <kiln/kiln.h>

#include "runtime/api/compact.h"
#include "runtime/api/measure_precision.h"
#include "runtime/api/profile_calls.h"
#include "runtime/api/wrapper.h"
#include "runtime/engine/layer_names.h"
#include "serialize/allowlist.h"
#include "serialize/file.h"

namespace kiln {
namespace {

using runtime::Wrapper;

Compiled wrap(const serialize::State& state, std::optional<detail::Original> original) {
  auto wrapper = std::make_unique<Wrapper>(state, std::move(original));
  runtime::check_layer_names(state.options, *wrapper->engine().weights());
  return {std::make_shared<CompiledImpl>(std::move(wrapper))};
}

serialize::State state_to_save(const Compiled& model, const SaveOptions& options) {
  serialize::State state = Wrapper::of(*model).snapshot_to_save();
  if (options.compact) runtime::make_compact(state);
  return state;
}

Options overridden(const Options& saved, const LoadOptions& given) {
  // A whole `Options` cannot say which of its fields were written, so its default must not turn Winograd's method on.
  const Options whole = given.options.value_or(saved);
  const Options& precise = whole.precision == Precision::Full ? saved : whole;
  return {.frozen_weights = given.frozen_weights.value_or(whole.frozen_weights),
          .strict = given.strict.value_or(whole.strict),
          .threads = given.threads.value_or(whole.threads),
          .max_plans = given.max_plans.value_or(whole.max_plans),
          .winograd = given.winograd.value_or(whole.winograd && saved.winograd),
          .compile_on_call = given.compile_on_call.value_or(whole.compile_on_call),
          .assume_pure = given.assume_pure.value_or(whole.assume_pure),
          .precision = given.precision.value_or(precise.precision),
          .full_precision = given.full_precision.value_or(precise.full_precision)};
}

template <typename Source>
Compiled load_from(Source& source, std::optional<detail::Original> original, const LoadOptions& options) {
  serialize::State state =
      serialize::load(source, {serialize::backing_for(options.map, original.has_value()),
                               original ? serialize::UnlistedOps::Drop : serialize::UnlistedOps::Refuse});
  const Options saved = std::exchange(state.options, overridden(state.options, options));
  runtime::check_new_options(state, saved);
  if (original) {
    runtime::refuse_if_compact(state.traces, "an original");
    const runtime::ModuleTree tree(original->module);
    runtime::move_weights_into(tree.table(), state);
    tree.set_training(state.training);
  }
  return wrap(state, std::move(original));
}

}  // namespace

Compiled detail::compile(Original original, const Options& options) {
  const serialize::State state{options, original.module ? original.module->name() : "callable"};
  return wrap(state, std::move(original));
}

Compiled detail::load(const std::filesystem::path& path, std::optional<Original> original, const LoadOptions& options) {
  return load_from(path, std::move(original), options);
}

Compiled detail::load(std::istream& stream, std::optional<Original> original, const LoadOptions& options) {
  return load_from(stream, std::move(original), options);
}

Compiled load(const std::filesystem::path& path, const LoadOptions& options) {
  return detail::load(path, std::nullopt, options);
}

Compiled load(std::istream& stream, const LoadOptions& options) { return detail::load(stream, std::nullopt, options); }

void save(const Compiled& model, const std::filesystem::path& path, const SaveOptions& options) {
  serialize::save(state_to_save(model, options), path);
}

void save(const Compiled& model, std::ostream& stream, const SaveOptions& options) {
  serialize::save(state_to_save(model, options), stream);
}

std::shared_ptr<torch::nn::Module> original(const Compiled& model) {
  Wrapper& wrapper = Wrapper::of(*model);
  return wrapper.engine().has_original() ? wrapper.members() : nullptr;
}

Report explain(const Compiled& model) { return Wrapper::of(*model).report(); }

Profile profile(Compiled model, const std::vector<at::Tensor>& inputs) {
  return runtime::profile_calls([&] { model->run(inputs); });
}

PrecisionError precision_error(Compiled model, const std::vector<at::Tensor>& inputs) {
  return runtime::measure_precision(Wrapper::of(*model).engine(),
                                    [&] { return model->run(runtime::copies_of(inputs)); });
}

void reset(const Compiled& model) { Wrapper::of(*model).reset(); }

void allow_op(std::string op) { serialize::allow_op(std::move(op)); }

}  // namespace kiln
