#include <kiln/error.h>
#include <kiln/state_dict.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <map>
#include <string_view>

#include "serialize/file.h"
#include "serialize/support/text.h"

namespace kiln {
namespace {

using serialize::NamedTensors;
using TensorsByName = std::map<std::string, at::Tensor>;

/// `torch.compile` adds its prefix wherever a child was compiled, and DDP adds one at the front.
std::string without_wrappers(std::string key, int data_parallel_levels) {
  constexpr std::string_view kCompiled = "._orig_mod.";
  constexpr std::string_view kDataParallel = "module.";
  key.insert(0, ".");
  for (std::size_t at = key.find(kCompiled); at != std::string::npos; at = key.find(kCompiled)) {
    key.replace(at, kCompiled.size(), ".");
  }
  key.erase(0, 1);
  while (data_parallel_levels-- > 0 && key.starts_with(kDataParallel)) key.erase(0, kDataParallel.size());
  return key;
}

/// A module may have a child of its own named "module", so the prefix goes only where more keys match without it.
int count_data_parallel_levels(const NamedTensors& saved, const TensorsByName& targets) {
  return std::ranges::max({0, 1, 2}, {}, [&](int levels) {
    return std::ranges::count_if(
        saved, [&](const auto& item) { return targets.contains(without_wrappers(item.first, levels)); });
  });
}

TensorsByName weights_of(const torch::nn::Module& module) {
  TensorsByName weights;
  for (const auto& item : module.named_parameters()) weights.emplace(item.key(), item.value());
  for (const auto& item : module.named_buffers()) weights.emplace(item.key(), item.value());
  return weights;
}

std::string listed_keys(const char* heading, const std::vector<std::string>& keys) {
  std::string list;
  for (const std::string& key : keys) list += (list.empty() ? heading : ", ") + serialize::in_quotes(key);
  return list;
}

}  // namespace

UnmatchedKeys load_state_dict(torch::nn::Module& module, const std::filesystem::path& path, bool strict) {
  const NamedTensors saved = serialize::load_state_dict(path);
  TensorsByName targets = weights_of(module);
  const int levels = count_data_parallel_levels(saved, targets);

  UnmatchedKeys unmatched;
  std::string problems;
  std::vector<std::pair<at::Tensor, at::Tensor>> copies;
  for (const auto& [key, source] : saved) {
    const auto target = targets.extract(without_wrappers(key, levels));
    if (!target) {
      unmatched.unexpected.push_back(key);
    } else if (target.mapped().sizes() != source.sizes()) {
      problems += c10::str("\n  ", serialize::in_quotes(key), " is ", source.sizes(), " in the file, but ",
                           target.mapped().sizes(), " in the module");
    } else {
      copies.emplace_back(target.mapped(), source);
    }
  }
  for (const auto& [name, tensor] : targets) {
    // A safetensors file holds a tied weight under one of its names.
    const auto is_this = [&](const auto& copy) { return copy.first.is_same(tensor); };
    if (std::ranges::none_of(copies, is_this)) unmatched.missing.push_back(name);
  }
  if (!problems.empty() || (strict && !(unmatched.missing.empty() && unmatched.unexpected.empty()))) {
    throw Error("kiln::load_state_dict: '" + serialize::printable(path.string()) + "' does not fit " + module.name() +
                ":" + problems + listed_keys("\n  missing from the file: ", unmatched.missing) +
                listed_keys("\n  not in the module: ", unmatched.unexpected) +
                (problems.empty() ? "\nPass strict=false to load the keys that match." : ""));
  }

  const c10::NoGradGuard no_grad;
  for (const auto& [target, source] : copies) target.copy_(source);
  return unmatched;
}

}  // namespace kiln
