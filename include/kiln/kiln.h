#pragma once

#include <kiln/bound_call.h>
#include <kiln/compiled.h>
#include <kiln/error.h>
#include <kiln/export.h>
#include <kiln/generator.h>
#include <kiln/options.h>
#include <kiln/original.h>
#include <kiln/precision_error.h>
#include <kiln/profile.h>
#include <kiln/report.h>
#include <kiln/state_dict.h>

#include <filesystem>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace kiln {

/// A model keeps the options that it was saved with, but for those given here: `load(path, {.threads = 1})`.
struct LoadOptions {
  /// Maps the file instead of reading it, so that processes share the weights. A stream is always read.
  bool map = false;
  /// Replaces the saved options as a whole, except that its defaults do not undo a saved `winograd = false` or
  /// `precision`, since those decide the results.
  std::optional<Options> options = std::nullopt;

  /// Each overrides the field of `Options` that has its name, and leaves the others.
  std::optional<bool> frozen_weights = std::nullopt;
  std::optional<bool> strict = std::nullopt;
  std::optional<int> threads = std::nullopt;
  std::optional<int> max_plans = std::nullopt;
  std::optional<bool> winograd = std::nullopt;
  std::optional<bool> compile_on_call = std::nullopt;
  std::optional<bool> assume_pure = std::nullopt;
  std::optional<Precision> precision = std::nullopt;
  std::optional<std::vector<std::string>> full_precision = std::nullopt;
};

struct SaveOptions {
  /// Stores the weights in the model's `Options::precision`. Such a file runs only from its traces.
  bool compact = false;
};

namespace detail {

KILN_API Compiled compile(Original original, const Options& options);
KILN_API Compiled load(const std::filesystem::path& path, std::optional<Original> original, const LoadOptions& options);
KILN_API Compiled load(std::istream& stream, std::optional<Original> original, const LoadOptions& options);

template <typename Type>
concept Model = !std::is_same_v<Type, LoadOptions>;

}  // namespace detail

/// Wraps a module (a holder, a `shared_ptr` or TorchScript's) or a callable that takes and returns tensors. The wrapper
/// shares the module. Nothing is traced or compiled until the first call.
template <typename Target>
// NOLINTNEXTLINE(performance-unnecessary-value-param): every target but TorchScript's is moved
Compiled compile(Target target, const Options& options = {}) {
  return detail::compile(detail::original_of(std::move(target)), options);
}

/// Writes the traces and weights as a `torch.save` file. A file that is there keeps its owner, permissions and links,
/// and is replaced atomically wherever those allow. It warns where the file would not serve inference on its own.
KILN_API void save(const Compiled& model, const std::filesystem::path& path, const SaveOptions& options = {});
KILN_API void save(const Compiled& model, std::ostream& stream, const SaveOptions& options = {});

/// Loads a model that runs from its traces, so the program need not contain its class. It compiles nothing and runs no
/// code from the file. Throws `FormatError` for a damaged, foreign or newer file.
KILN_API Compiled load(const std::filesystem::path& path, const LoadOptions& options = {});
KILN_API Compiled load(std::istream& stream, const LoadOptions& options = {});

/// Loads the weights and modes into `original` and wraps it, so that any input can be traced. Where its parameters and
/// buffers are not the file's, it throws `Error` and changes none.
template <detail::Model Target>
Compiled load(const std::filesystem::path& path, Target original, const LoadOptions& options = {}) {
  return detail::load(path, detail::original_of(std::move(original)), options);
}
template <detail::Model Target>
Compiled load(std::istream& stream, Target original, const LoadOptions& options = {}) {
  return detail::load(stream, detail::original_of(std::move(original)), options);
}

/// The wrapped module, or null for a callable and for a model that runs from its traces.
KILN_API std::shared_ptr<torch::nn::Module> original(const Compiled& model);

KILN_API Report explain(const Compiled& model);

/// Times each step of `model->run(inputs)` under `no_grad`. The call is repeated for about a third of a second, with
/// whatever effects it has on the model and the inputs.
KILN_API Profile profile(Compiled model, const std::vector<at::Tensor>& inputs);

/// Compares `model->run(inputs)` with the same call in full precision. The call is repeated once for each layer, under
/// `no_grad` and on copies of the inputs. The model's buffers are put back after each.
KILN_API PrecisionError precision_error(Compiled model, const std::vector<at::Tensor>& inputs);

/// Forgets the plans, and the traces too where there is an original.
KILN_API void reset(const Compiled& model);

/// Lets loaded traces call an op that is not on kiln's allowlist, such as "torchvision::nms", for the rest of the
/// process.
KILN_API void allow_op(std::string op);

}  // namespace kiln
