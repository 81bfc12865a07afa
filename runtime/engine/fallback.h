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
    /// Its trace holds its ops, but cannot give its gradients. It is followed, and `strict` lets it pass.
    Gradients,
    Autograd,   ///< The caller uses autograd in a way that needs each op, so `strict` lets it pass.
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
  static Fallback for_gradients() {
    return {Kind::Gradients, "its gradients depend on a hook, a custom function or memory that its results share"};
  }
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
  static Fallback for_observed_autograd() {
    return {Kind::Autograd, "hooks for saved tensors are set, as by a checkpoint, or anomalies are detected"};
  }
  static Fallback for_other_backward_passes() {
    return {Kind::Autograd, "its backward passes keep asking for second derivatives, inner gradients or other outputs"};
  }
  static Fallback for_unrepaid_backward() { return {Kind::Autograd, "compiling its backward pass has not paid yet"}; }
  static Fallback for_lack_of_backward(const std::string& cause) {
    return {.reason = "its backward pass cannot be compiled: " + cause};
  }
  static Fallback for_plain_data() { return {Kind::PlainData, "it neither takes nor makes a tensor"}; }

  /// Whether the original's ops can still be compiled, by following it.
  [[nodiscard]] bool is_followed() const {
    return kind == Kind::Untraceable || kind == Kind::Unguarded || kind == Kind::Gradients;
  }
  /// Whether the user can hardly want anything else, so that it needs no warning and `strict` lets it pass.
  [[nodiscard]] bool is_expected() const { return kind != Kind::Circumstance && kind != Kind::Untraceable; }
};

/// What keeps any trace from standing for this call.
std::optional<Fallback> obstacle_to(const Call& call);

}  // namespace kiln::runtime
