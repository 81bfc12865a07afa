#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "runtime/engine/call.h"

namespace kiln::runtime {

/// Why a call is left to its source.
struct Fallback {
  enum class Kind : std::uint8_t {
    Circumstance,  ///< Something about this call or those before it.
    Untraceable,   ///< Something that the model does, which no trace can hold.
    Unguarded,     ///< A trace holds its ops, but the model's code must run as well, so `strict` lets it pass.
    Gradients,
    /// In eval mode, for a model that must be followed. `strict` lets it pass.
    UnguardedGradients,
    PlainData,  ///< There is nothing to compile, so even `strict` lets it pass.
    Race,       ///< Another thread changed the model during the call, which `strict` lets pass too.
  };
  Kind kind = Kind::Circumstance;
  /// A clause that follows "because".
  std::string reason;
  /// As in `HostFindings`.
  std::vector<std::int64_t> clock_reads;
  /// Calls like it have come at other sizes.
  bool sizes_vary = false;

  static Fallback untraceable(std::string reason) { return {Kind::Untraceable, std::move(reason)}; }
  static Fallback for_gradients() { return {Kind::Gradients, "gradients are needed"}; }
  static Fallback for_lack_of_warm_up() {
    return {.reason = "no warm-up has compiled such a call, and compile_on_call is off"};
  }
  static Fallback for_changing_signatures() {
    return {.reason = "its arguments' shapes or scalars keep changing; one that comes again is compiled"};
  }
  static Fallback for_new_sizes() { return {Kind::Unguarded, "its inputs come in new sizes", {}, true}; }
  static Fallback for_lack_of_guards() {
    return {Kind::Unguarded, "no guard can watch C++ code, and assume_pure is off"};
  }
  static Fallback for_unguarded_gradients() {
    return {Kind::UnguardedGradients, "gradients are enabled; call it under torch::NoGradGuard, or set assume_pure"};
  }
  static Fallback for_plain_data() { return {Kind::PlainData, "it neither takes nor makes a tensor"}; }

  /// Whether the original's ops can still be compiled, by following it.
  [[nodiscard]] bool is_followed() const { return kind == Kind::Untraceable || kind == Kind::Unguarded; }
  [[nodiscard]] bool passes_strict() const {
    return kind != Kind::Circumstance && kind != Kind::Untraceable && kind != Kind::Gradients;
  }
  /// Whether the user can hardly want anything else, and needs no warning.
  [[nodiscard]] bool is_expected() const {
    return kind != Kind::Circumstance && kind != Kind::Untraceable && kind != Kind::UnguardedGradients;
  }
};

/// What keeps any trace from standing for this call.
std::optional<Fallback> obstacle_to(const Call& call);

}  // namespace kiln::runtime
