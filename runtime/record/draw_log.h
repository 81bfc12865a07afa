#pragma once

#include <ATen/core/MT19937RNGEngine.h>
#include <ATen/core/ivalue.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace c10 {
class FunctionSchema;
}

namespace kiln::record {

/// Follows this thread's draws from the default generator, so that they can be taken back without taking back another
/// thread's, which would then repeat. The logs of a thread nest, and each hears of every draw.
class DrawLog {
 public:
  /// With `may_seed`, a new seed is taken for this thread's doing.
  explicit DrawLog(bool may_seed = false);
  ~DrawLog();
  DrawLog(const DrawLog&) = delete;
  DrawLog& operator=(const DrawLog&) = delete;

  /// Takes back the draws that no other thread has drawn after. The numbers of the others are skipped.
  void rewind();
  /// How many ops have drawn.
  [[nodiscard]] std::int64_t count() const { return count_; }

  static bool is_active();
  /// Runs an op whose arguments are on top of `stack`. If it takes a generator and is given the default one, it draws
  /// from a copy while the default one is locked, which tells its draws from anyone else's.
  static void run_op(const c10::FunctionSchema& schema, std::vector<c10::IValue>& stack, c10::function_ref<void()> run);

  struct GeneratorState {
    at::mt19937_data_pod engine{};
    std::optional<float> spare_float;
    std::optional<double> spare_double;
  };

 private:
  /// Tells each of the thread's logs that the thread has moved the generator. The caller holds its lock.
  static void note_move(const GeneratorState& from, const GeneratorState& to);
  void catch_up(const GeneratorState& now);

  c10::impl::IncludeDispatchKeyGuard key_;
  DrawLog* outer_;
  bool may_seed_;
  std::int64_t count_ = 0;
  /// Only this thread has moved the generator from the first of these to the second.
  GeneratorState start_;
  GeneratorState last_;
};

}  // namespace kiln::record
