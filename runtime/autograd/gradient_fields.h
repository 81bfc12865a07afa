#pragma once

#include <ATen/core/TensorBody.h>

#include <cstdint>
#include <span>
#include <vector>

namespace kiln::runtime {

/// A parameter, and its `.grad` as a run began.
struct GradientField {
  at::Tensor leaf;
  at::Tensor before;
};

/// What a training step does to its parameters' `.grad` fields, which no op shows.
///
/// The step's trace has the new gradients as its last outputs, and the old ones that it reads among its captures.
class GradientFields {
 public:
  /// Make it after the run. It appends the new gradients to `outputs`.
  GradientFields(std::span<const GradientField> fields, std::vector<at::Tensor>& outputs);
  void find_among(std::span<const at::Tensor> captures);

  /// Whether the same fields are set as when the recorded run began, and no parameter has a hook.
  [[nodiscard]] bool hold() const;
  [[nodiscard]] bool has_hooks() const;
  [[nodiscard]] bool does_the_same_as(const GradientFields& other) const;

  /// The captures with today's gradients in place of the recorded ones, or nothing where it reads none.
  [[nodiscard]] std::vector<at::Tensor> with_gradients(std::span<const at::Tensor> captures) const;
  /// Frees the gradients that the step begins by dropping, so that the new ones can take their memory.
  void drop_unread() const;
  /// Moves the last of the plan's `outputs` into the fields. Results that had a history get one that has been used.
  void assign(std::vector<at::Tensor>& outputs) const;

 private:
  enum class Fate : std::uint8_t { Kept, Dropped, Replaced };
  struct Field {
    at::Tensor leaf;
    bool was_set = false;
    Fate fate = Fate::Kept;
    /// Where the step reads the old gradient: that, and its position among the captures.
    at::Tensor read;
    std::int64_t capture = -1;
  };

  std::vector<Field> fields_;
  /// Beside the step's own results.
  std::vector<bool> had_history_;
};

}  // namespace kiln::runtime
