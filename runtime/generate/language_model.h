#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "serialize/program/state.h"

namespace kiln::generate {

/// What a file says of its language model: the settings, and the sizes for which the traces were confirmed.
class LanguageModel {
 public:
  /// So many tokens go through the model together, and attend over a cache of this length.
  struct Block {
    std::int64_t tokens = 0;
    std::int64_t capacity = 0;
  };

  /// Throws `Error` where there is no `generation`.
  LanguageModel(const std::string& name, const std::optional<serialize::Generation>& generation,
                std::span<const std::shared_ptr<const ir::GuardedTrace>> traces);

  [[nodiscard]] const serialize::Generation& settings() const { return settings_; }
  [[nodiscard]] bool has_encoder() const { return settings_.start_token.has_value(); }
  /// Each is [1, heads, capacity, depth].
  [[nodiscard]] const std::vector<ir::InputSpec>& cache() const { return cache_; }

  [[nodiscard]] std::int64_t largest_capacity() const { return *capacities_.at(1).rbegin(); }
  [[nodiscard]] std::int64_t longest_prompt() const;
  /// The largest with at most `pending` tokens, to follow the `cached` ones. They do not fill the largest capacity.
  [[nodiscard]] Block next_block(std::int64_t cached, std::int64_t pending) const;
  /// What the encoder's input is padded to. There is always some padding, since a model may treat none as a special
  /// case.
  [[nodiscard]] std::int64_t padded_length(std::int64_t prompt) const { return *source_lengths_.upper_bound(prompt); }

 private:
  /// By the number of tokens in a block, the largest first.
  using Capacities = std::map<std::int64_t, std::set<std::int64_t>, std::greater<>>;

  serialize::Generation settings_;
  std::vector<ir::InputSpec> cache_;
  Capacities first_capacities_;
  Capacities capacities_;
  std::set<std::int64_t> source_lengths_;
};

}  // namespace kiln::generate
